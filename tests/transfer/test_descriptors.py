import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import refused

import rowlane as rl
from rowlane._transfer.lists.blocks import ByteRanges
from rowlane._transfer.lists.parse import integers

small = st.integers(0, 40)
runs = st.lists(st.tuples(st.integers(0, 999), small, small, small), max_size=12)


def unrolled(rows):
    return [(start + n * stride, size) for start, size, stride, count in rows for n in range(count)]


def listed(descs):
    return list(zip(*(column.tolist() for column in descs._blocks.expanded()), strict=True))


@given(runs, st.booleans(), st.sampled_from([list, np.array, torch.tensor]), st.randoms())
def test_every_form_counts_and_indexes_the_blocks_as_given(rows, is_strided, form, random):
    blocks = unrolled(rows)
    given_rows = rows if is_strided else blocks
    descs = rl.Descriptors(form(given_rows) if given_rows else [])
    assert (len(descs), descs.nbytes) == (len(blocks), sum(size for _, size in blocks))
    assert listed(descs) == listed(pickle.loads(pickle.dumps(descs))) == blocks
    indices = [random.randrange(-len(blocks), len(blocks)) for _ in blocks[:50]]
    for chooser in indices, np.array(indices, np.int32), torch.tensor(indices, dtype=torch.int16):
        assert listed(descs[chooser]) == [blocks[index] for index in indices]
    assert [descs[index] for index in indices[:3]] == [blocks[index] for index in indices[:3]]
    assert listed(descs[-2::-3]) == blocks[-2::-3]


@given(runs, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 1500)), max_size=5))
def test_blocks_are_inside_only_if_each_lies_in_one_range(rows, ranges):
    blocks, extents = unrolled(rows), np.array(ranges, np.int64).reshape(-1, 2)
    inside = all(
        any(low <= start and start + size <= low + extent for low, extent in ranges)
        for start, size in blocks
    )
    for descs in map(rl.Descriptors, (rows, blocks)):
        outside = ByteRanges(extents[:, 0], extents.sum(axis=1)).first_outside(descs._blocks)
        assert (outside is None) == inside


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 9)), max_size=9), st.booleans())
def test_overlaps_are_found(blocks, same_length):
    blocks = [(start, 4 if same_length else size) for start, size in blocks]
    apart = all(a + size <= b for (a, size), (b, _) in itertools.pairwise(sorted(blocks)))
    assert rl.Descriptors(blocks)._blocks.is_disjoint() == apart


def test_evenly_spaced_lists_stay_strided():
    huge = rl.Descriptors([(8, 4, 16, 2**40)])
    assert (len(huge), huge[-1]) == (2**40, (8 + 16 * (2**40 - 1), 4))
    spelt_out = rl.Descriptors(np.column_stack([np.arange(10**6) * 16, np.full(10**6, 4)]))
    for descs in spelt_out, huge[np.arange(0, 10**6, 3)], spelt_out[5:]:
        assert descs._blocks.table.shape == (1, 4)


def test_long_lists_are_copied_and_chosen_from_by_several_threads():
    rng = np.random.default_rng(0)
    rows, indices = np.full((400_000, 2), 8), rng.integers(400_000, size=300_000)
    rows[:, 0] = rng.permutation(len(rows))
    for odd_length in 8, 9:
        rows[333_333, 1] = odd_length
        source = rows.copy()
        descs = rl.Descriptors(source)
        source.fill(0)
        chosen = [descs[indices + 0], descs[indices[::-1]], descs[indices.tolist()]]
        for got, order in zip(chosen, (1, -1, 1), strict=True):
            assert np.array_equal(np.column_stack(got._blocks.expanded()), rows[indices[::order]])
    indices[-1] = len(rows)
    with refused(IndexError, "index 400000 is out of range for 400000 descriptors"):
        descs[indices]


def test_lists_of_other_integers_and_sequences_are_read_exactly():
    assert list(rl.Descriptors([(np.int32(1), 2), [2**53 + 1, np.uint64(4)]])) == [
        (1, 2),
        (2**53 + 1, 4),
    ]
    assert integers([-1, 2**63 - 1, -(2**63)]).tolist() == [-1, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize(
    ("rows", "builtin", "words"),
    [
        ([(0, -1)], ValueError, "negative"),
        (np.array([[0, 1], [-5, 1]]), ValueError, r"descriptor 1, \(-5, 1\), has a negative"),
        (np.array([[0, 1, -1, 2]]), ValueError, "negative"),
        ([(2**62, 1)], ValueError, r"beyond 2\*\*62"),
        ([(2**63 - 1, 2**63 - 1), (0, 1)], ValueError, r"beyond 2\*\*62"),
        ([(0, 1, 2**32, 2**32 + 1)], ValueError, r"beyond 2\*\*62"),
        ([(0, 2**40, 0, 2**40)], ValueError, r"beyond 2\*\*62"),
        ([(0, 0, 0, 2**62)] * 2, ValueError, r"beyond 2\*\*62"),
        ([(2**64, 1)], ValueError, "beyond 64 bits"),
        (np.array([[2**64 - 1, 1]], np.uint64), ValueError, "beyond 64 bits"),
        ([(0, 1.5)], TypeError, "float"),
        (np.ones((1, 2)), TypeError, "their type is float64"),
        ([(0, 1, 2)], TypeError, "rows of 2 or 4 integers"),
        ([(0, 1), (0, 1, 2, 3)], TypeError, "one row has 2 items and another 4"),
        ([0, 1], TypeError, "rows of 2 or 4 integers"),
        (None, TypeError, "rows of 2 or 4 integers"),
    ],
)
def test_impossible_rows_are_refused(rows, builtin, words):
    with refused(builtin, words):
        rl.Descriptors(rows)


@pytest.mark.parametrize(
    ("index", "builtin"),
    [
        *((index, IndexError) for index in (3, -4, [2**32], [2**70], np.array([2**63], "u8"))),
        *((index, TypeError) for index in (True, [True], [0.0], [[0]], [[0], 1], "a", [None])),
    ],
)
def test_bad_indices_are_refused(index, builtin):
    with refused(builtin, "out of range|must"):
        rl.Descriptors([(0, 1, 1, 3)])[index]
