"""Arrays of every rank and stride, for property tests."""

import numpy as np
from hypothesis import strategies as st


def numbers(rng, shape, dtype):
    """Integers over their whole range, and floats whose sum depends on its order."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = np.asarray(rng.random(shape, np.float32) * np.float64(2 / 3) - 1 / 3)
    if dtype.kind == "b":
        return values > 0.3
    return np.asarray(values * (1 + 0.7j) if dtype.kind == "c" else values, dtype)


@st.composite
def arrays(draw, shape, dtype):
    """A view with its axes in any order, each of which may skip or run backwards."""
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    base = numbers(rng, [shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


@st.composite
def indexed(draw, dtype):
    """A table, and indices into it."""
    rows, row = (
        draw(st.integers(1, 6)),
        draw(st.lists(st.sampled_from([1, 2, 3, 3, 0]), max_size=3)),
    )
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 19, 0]), max_size=2))
    indices = draw(arrays(shape, draw(st.sampled_from(["int32", "int64"]))))
    indices %= 2 * rows
    indices -= rows
    return draw(arrays([rows, *row], dtype)), indices
