"""Records that a GPU unpacks. All but `cpu` import torch and Triton."""
