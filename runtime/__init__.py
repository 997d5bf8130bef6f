"""The embeddable cache."""
