"""Tensors, streams and Triton. torch is imported only when a caller names a device."""
