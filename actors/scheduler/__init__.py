"""The scheduler actor: which requests run in each step."""
