"""Sparse matrices with their dense equals."""

import numpy as np
import scipy.sparse

import rowlane as rl


def counts(rows=60, width=24, dtype="float32", seed=0):
    """Dense. Row 1 is empty, and row 2 is full."""
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 9, (rows, width)) * (rng.random((rows, width)) < 0.2)
    values[1:3] = [[0], [3]]
    return values.astype(dtype)


def both(dense, **others):
    """A dataset in which x is sparse, and one in which it is dense."""
    return [rl.open({"x": x, **others}) for x in (scipy.sparse.csr_array(dense), dense)]


def stored_table():
    """What `version-3-sparse.rowlane` was packed from."""
    dense = np.arange(12 * 7).reshape(12, 7) ** 2 % 11 // 8
    return both(dense, i=np.arange(12))


def stored_features():
    return {"x": "x", "i": "i", "scaled": rl.standardize(rl.log1p("x"))}
