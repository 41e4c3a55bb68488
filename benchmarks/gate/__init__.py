"""Saves runs, holds one against the history of its kind of machine, and draws that history."""
