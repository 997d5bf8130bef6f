"""Moves pages between the device and the host."""
