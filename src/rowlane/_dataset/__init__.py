"""Many files as one table: discovery, filter, split, and the cache of packs."""
