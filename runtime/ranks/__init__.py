"""Carries out jobs, on one rank and on all."""
