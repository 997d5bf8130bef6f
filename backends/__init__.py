"""Stores of bytes by key."""
