"""The table of tenants, and the removal of one tenant's pages from among the others'."""
