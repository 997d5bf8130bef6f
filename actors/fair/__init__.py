"""Divides a process's memory and threads among tenants. Without tenants, every request belongs to ""."""
