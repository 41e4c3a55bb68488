"""Records that a GPU unpacks. This package imports torch and Triton."""
