"""Starts the actors, watches them, restarts them and stops them. It imports no torch."""
