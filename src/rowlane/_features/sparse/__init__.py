"""Sparse matrices, from a user's objects to a column of Arrow."""
