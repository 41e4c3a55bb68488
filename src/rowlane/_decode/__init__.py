"""Compressed columns as plans, which say nothing of format or device, and what runs them."""
