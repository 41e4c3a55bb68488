"""Rows by number. Each kind of store is a subclass of `store.Store`, and needs no registering."""
