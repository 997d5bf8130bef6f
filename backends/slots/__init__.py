"""What the stores that keep values in slot files share."""
