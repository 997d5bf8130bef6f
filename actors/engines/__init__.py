"""Plug-ins for other engines. Each module imports its engine, so none is imported here."""
