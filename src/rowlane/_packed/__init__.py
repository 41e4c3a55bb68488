"""Packed rows: the record layout, its file, and the kernels that pack and unpack."""
