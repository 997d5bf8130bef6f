"""What callers hold: a client, its leases, and answers to wait for."""
