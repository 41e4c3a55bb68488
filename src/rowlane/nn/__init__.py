"""Indexing and embeddings for PyTorch, with a backward pass that is fast and repeatable."""

from rowlane._torch.tensors import require_torch as _require_torch

_require_torch("rowlane.nn")

from rowlane.nn._accelerate import accelerate  # noqa: E402
from rowlane.nn._modules import Embedding, EmbeddingBag, index  # noqa: E402

__all__ = ["Embedding", "EmbeddingBag", "accelerate", "index"]
