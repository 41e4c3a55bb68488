"""Columns to model inputs: what users ask for, fitting it, and converting Arrow data."""
