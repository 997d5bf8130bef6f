"""The HTTP routes, with the access checks and limits that every request passes first."""
