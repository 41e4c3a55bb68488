import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from layouts import arrays, indexed, numbers
from spans import spans_of
from support import assert_same, refused

import rowlane as rl

TYPES = (
    "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128 bool"
)


def check(table, indices, values, wrap=lambda array: array):
    """Twice, because a first call may go the long way and open the shortcut for the second."""
    for _ in range(2):
        wide = np.float32 if table.dtype == np.float16 else table.dtype
        expected = table.astype(wide)
        # On a 1-D table, `np.add.at` misreads values that broadcast over 2-D indices.
        full = np.broadcast_to(values, (*indices.shape, *table.shape[1:]))
        np.add.at(expected, indices, full.astype(wide))
        assert rl.scatter_add(wrap(table), wrap(indices), wrap(values)) is None
        assert table.tobytes() == expected.astype(table.dtype).tobytes()


@pytest.mark.parametrize("dtype", [*TYPES.split(), "float16"])
@pytest.mark.parametrize("row", [(), (3,), (5, 67)], ids=str)
def test_every_type_equals_numpy(dtype, row):
    rng = np.random.default_rng(0)
    indices = rng.integers(-9, 9, 150)
    indices[10:60] = 4  # long enough to be added in registers
    table, values = numbers(rng, (9, *row), dtype), numbers(rng, (150, *row), dtype)
    check(table, indices, values)
    check(table, indices.astype(np.int32) % 9, values, torch.from_numpy)


@given(st.data(), st.sampled_from(["float32", "float16"]))
def test_any_rank_stride_and_broadcast_equals_numpy(data, dtype):
    table, indices = data.draw(indexed(dtype))
    full = (*indices.shape, *table.shape[1:])
    shape = [data.draw(st.sampled_from([1, length])) for length in full]
    check(table, indices, data.draw(arrays(shape[data.draw(st.integers(0, len(full))) :], dtype)))


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize(
    ("count", "width", "hot_share", "strategy"),
    [
        (100, 16, 0, "direct"),
        (200_000, 1, 0.5, "scalar"),
        (90_000, 16, 0.1, "rows"),
        (9000, 131, 0, "rows"),
        (90_000, 16, 1, "direct"),
        (1100, 2051, 0.95, "columns"),
        (300, 15_001, 0, "columns"),
    ],
)
def test_every_strategy_gives_the_same_bits(
    count, width, hot_share, strategy, threads, monkeypatch
):
    monkeypatch.setenv("ROWLANE_THREADS", str(threads))
    rng = np.random.default_rng(0)
    indices = np.where(rng.random(count) < hot_share, -7, rng.integers(-500, 500, count))
    table, values = numbers(rng, (500, width), "float32"), numbers(rng, (count, width), "float32")
    check(table, indices.astype(np.int32 if width % 2 else np.int64), values)
    (span,) = spans_of("scatter_add", lambda: rl.scatter_add(table, indices, values))
    alone = "scalar" if width == 1 else "direct"
    assert span == {
        "strategy": alone if threads == 1 else strategy,
        "indices": count,
        "width": width,
    }


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("orders", ["FC", "CF", "FF"])
def test_threads_share_transposed_operands(orders, dtype):
    rng = np.random.default_rng(0)
    table, values = (
        np.asarray(numbers(rng, (rows, 20), dtype), order=order)
        for rows, order in zip((5000, 9000), orders, strict=True)
    )
    check(table, rng.integers(0, 5000, 9000), values)


@pytest.mark.parametrize("width", [1, 3, 1028])
def test_a_million_integer_ones_into_sixty_rows(width):
    indices, table = (
        np.random.default_rng(0).integers(0, 60, 10**6),
        np.zeros((60, width), np.int64),
    )
    rl.scatter_add(table, indices, 1)
    assert_same(table, np.bincount(indices)[:, None].repeat(width, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_add_up_in_float32(dtype):
    table, index = torch.zeros(2, dtype=dtype), torch.tensor([1]).expand(4096)
    (span,) = spans_of("scatter_add", lambda: rl.scatter_add(table, index, torch.ones(4096)))
    assert (table.tolist(), span["strategy"]) == ([0, 4096], "sorted")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_rounds_as_torch_does_and_other_rows_keep_their_bits(dtype):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    table = torch.stack([bits, bits]).view(dtype)
    shuffled = bits[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    values = torch.stack([(bits - 700).view(dtype), shuffled.view(dtype) / 2**14])
    expected = (table[0].float() + values[0].float() + values[1].float()).to(dtype)
    rl.scatter_add(table, [0, 0], values)
    torch.testing.assert_close(table[0], expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(table[1].view(torch.int16), bits)


def test_zeros_keep_their_sign_and_infinities_meet():
    table = np.array([-0.0, -0.0, np.inf, 5e-324])
    rl.scatter_add(table, [0] * 40 + [1, 2, 3], [-0.0] * 40 + [0.0, -np.inf, 5e-324])
    assert str(table.tolist()) == "[-0.0, 0.0, nan, 1e-323]"


def test_int32_indices_reach_past_two_billion_elements(tmp_path):
    table = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(2**24 + 1, 256))
    for view in table, np.asarray(table), np.asarray(table):
        rl.scatter_add(view, np.array([2**24, -1], np.int32), np.ones((2, 256), np.int8))
        assert rl.gather(view, np.array([2**24], np.int32)).tolist() == [table[-1].tolist()]
    assert (table[-1].tolist(), table[0].any()) == ([6] * 256, False)


def test_values_and_indices_may_lie_in_the_table():
    for _ in range(2):
        table = np.arange(6)
        rl.scatter_add(table, np.array([1, 2, 3]), table[:3])
        assert table.tolist() == [0, 1, 3, 5, 4, 5]
        table = torch.tensor([1, 2, 0])
        rl.scatter_add(table, table, torch.full((3,), 100))
        assert table.tolist() == [101, 102, 100]


def test_unaligned_memory_and_interleaved_strides():
    table = np.zeros(8 * 40 + 1, np.uint8)[1:].view(np.float64).reshape(8, 5)
    check(table, np.array([1, 7, 1]), np.ones((3, 5)))
    woven = np.lib.stride_tricks.as_strided(np.zeros(8), (3, 2), (16, 24))
    check(woven, np.array([2, 0, 2]), np.ones((3, 2)))


@pytest.mark.parametrize(
    ("table", "values", "expected"),
    [
        (np.ones(1, np.float32), np.array([2**-24 + 2**-50]), 1),  # cast first, so a tie
        (np.zeros(1, np.uint8), 255, 255),
        (np.zeros(1, np.uint64), [2**64 - 1], 2**64 - 1),
        (np.zeros(1, np.int16), np.array([True]), 1),
        (np.zeros(1), torch.tensor([1.5], dtype=torch.bfloat16), 1.5),
        (np.zeros(1), np.array([3], ">i4"), 3),
        (torch.zeros(1, dtype=torch.bfloat16), 257, 256),
        (torch.zeros(1), torch.tensor([2j]).conj().imag, -2),
        (torch.zeros(1, dtype=torch.complex64), torch.tensor([2j]).conj(), -2j),
    ],
)
def test_values_take_the_tables_type(table, values, expected):
    rl.scatter_add(table, np.array([0]), table * 0)
    rl.scatter_add(table, np.array([0]), values)
    assert table.item() == expected


@pytest.mark.parametrize(
    ("indices", "values", "builtin", "message"),
    [
        (np.array([0, 4]), np.ones((2, 3), "i4"), IndexError, "index 4 is out of range for 4 rows"),
        (np.array([0, -5], "i4"), np.ones((2, 3), "i4"), IndexError, "index -5 is out of range"),
        (np.array([0, 2**63 - 1]), 1, IndexError, "out of range"),
        (np.array([2**64 - 1], "u8"), 1, IndexError, "out of range"),
        ([2**70], 1, IndexError, "out of range"),
        (np.array([0.0]), 1, TypeError, "must be integers"),
        (torch.zeros(1, dtype=torch.bfloat16), 1, TypeError, "must be integers"),
        (np.ones(4, bool), 1, TypeError, "np.flatnonzero"),
        ([[0], [1, 2]], 1, TypeError, "cannot be made an array"),
        (slice(2), 1, TypeError, "must be integers"),
        (
            np.array([0, 1]),
            np.ones((3, 2), "i4"),
            ValueError,
            r"\(3, 2\) do not broadcast to \(2, 3",
        ),
        (np.array([0, 1]), np.ones((1, 2, 3), "i4"), ValueError, "do not broadcast"),
        (np.array([0, 1]), np.ones((2, 3), "f4"), TypeError, "float32 cannot be added to .* int32"),
        ([0], 0.5, TypeError, "cannot be added"),
        ([0], "1", TypeError, "cannot be added"),
        ([0], None, TypeError, "plain values"),
        ([0], 2**31, ValueError, "2147483648 does not fit"),
        ([0], torch.ones(3, device="meta"), RuntimeError, "values is on meta"),
        ([0], torch.ones(3).to_sparse(), TypeError, "must be a dense tensor"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(indices, values, builtin, message):
    table = np.zeros((4, 3), np.int32)
    rl.scatter_add(table, np.array([0]), table[:1].copy())
    with refused(builtin, message):
        rl.scatter_add(table, indices, values)
    assert not table.any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_bad_last_index_stops_a_large_call_before_it_writes(dtype):
    table, indices = np.zeros((99, 16), dtype), np.arange(600_000) % 99
    indices[-1] = 99
    with refused(IndexError, "index 99"):
        rl.scatter_add(table, indices, np.ones((len(indices), 16), dtype))
    assert not table.any()


@pytest.mark.parametrize(
    ("table", "builtin", "message"),
    [
        (np.frombuffer(bytes(8), np.float32), ValueError, "table is read-only"),
        (torch.zeros(1).expand(2), ValueError, "repeats its memory"),
        (torch.zeros(3).unfold(0, 2, 1), ValueError, "repeats its memory"),
        (torch.zeros(2, requires_grad=True), ValueError, "requires a gradient"),
        (torch.zeros(1, dtype=torch.complex64).conj().imag, ValueError, "lazily negated"),
        (torch.zeros(2).to_sparse(), TypeError, "must be a dense tensor"),
        (torch.zeros(2, device="meta"), RuntimeError, "only the CPU"),
        (np.zeros(2, ">f4"), TypeError, "byte order"),
        (np.zeros(2, "M8[s]"), TypeError, "cannot add to a table of datetime64"),
        (np.zeros((), np.float32), ValueError, "at least one dimension"),
        (np.zeros(0, np.float32), IndexError, "out of range for 0 rows"),
        ([0.0], TypeError, "must be an array or a tensor, not list"),
    ],
)
def test_a_bad_table_is_named(table, builtin, message):
    wrap = torch.from_numpy if isinstance(table, torch.Tensor) else np.asarray
    operands = wrap(np.array([0])), wrap(np.ones(1, np.float32))
    rl.scatter_add(wrap(np.zeros(2, np.float32)), *operands)
    with refused(builtin, message):
        rl.scatter_add(table, *operands)


def test_autograd_notices_the_write():
    weight = torch.nn.Parameter(torch.ones(3))
    for indices in [0], torch.tensor([0]):
        loss = weight.square().sum()
        with torch.no_grad():
            rl.scatter_add(weight, indices, torch.ones(1))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        table = torch.zeros(3)
        rl.scatter_add(table, torch.tensor([0]), weight[:1].clone())
    assert table.tolist() == [3, 0, 0]
