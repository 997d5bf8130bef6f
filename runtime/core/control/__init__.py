"""Operations that are no requests: drains, stats, lookups, pins, blobs and changes of the store."""
