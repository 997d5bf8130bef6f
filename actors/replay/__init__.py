"""`kvtier replay`: what a trace's hit rate would be, for given pools and policies."""
