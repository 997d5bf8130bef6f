"""The declared settings, and how they are read."""
