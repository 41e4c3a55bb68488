"""Rows that stay in their files of arrays. All but `device` work without torch."""
