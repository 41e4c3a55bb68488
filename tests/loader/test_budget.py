"""`rl.Budget`, and resuming what language models load on another number of ranks."""

import hashlib
import itertools
import json
import pickle

import numpy as np
import pytest
from documents import documents
from support import assert_same, numbered, refused

import rowlane as rl
from rowlane._loader.orders.shuffled import Shuffled

LENGTHS = np.arange(700) ** 2 % 1009 // 17
BUDGET = rl.Budget("tokens", 200)


def with_numbers(lengths):
    return rl.zip([documents(lengths), numbered(len(lengths))])


@pytest.fixture(scope="module")
def rows():
    return with_numbers(LENGTHS)


def ranks_of(rows, size, count, state=None, **options):
    loaders = [rl.Loader(rows, size, rank=n, world_size=count, **options) for n in range(count)]
    for one in loaders if state else ():
        one.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def in_turn(loaders, steps=None):
    each = itertools.islice(zip(*loaders, strict=True), steps)
    return [batch for step in each for batch in step]


def numbers(batches):
    return [batch["i"].tolist() for batch in batches]


def plain_batches(widths, budget, seed, epoch):
    """As docs/format.md words it."""
    shuffled = Shuffled(len(widths), seed, epoch).rows(0, len(widths)).tolist()
    left, batches = sorted(shuffled, key=lambda row: -widths[row]), []
    pool_batches = min(max(sum(widths) // budget // 32, 2), 16)
    while left:
        size = budget // widths[left[0]]
        count = pool_batches * size if len(left) >= 2 * pool_batches * size else len(left)
        members, left = set(left[:count]), left[count:]
        pool = [row for row in shuffled if row in members]
        batches += [pool[first : first + size] for first in range(0, count, size)]
    return [
        batches[n] for n in Shuffled(len(batches), seed, epoch, "batches").rows(0, len(batches))
    ]


@pytest.mark.parametrize("budget", [64, 200, 5000, 10**12])
@pytest.mark.parametrize("multiple_of", [1, 8])
def test_it_equals_the_plain_algorithm(rows, budget, multiple_of):
    padded = rows.padded(multiple_of=multiple_of)
    loader = rl.Loader(padded, rl.Budget("tokens", budget), seed=5)
    widths = np.maximum(LENGTHS + -LENGTHS % multiple_of, 1).tolist()
    for epoch in range(2):
        batches = list(loader)
        assert numbers(batches) == plain_batches(widths, budget, 5, epoch)
        assert len(batches) == len(loader)
        for batch in batches:
            assert max(batch["tokens"].size, len(batch["i"])) <= budget
            assert_same(batch, padded.take(batch["i"]))


@pytest.mark.parametrize(
    ("options", "count", "digest"),
    [({}, 126, "e2ec0456acd9567f"), ({"shuffle": False}, 126, "a76f0b57c0d75ae6")],
)
def test_the_order_never_changes(rows, options, count, digest):
    batches = numbers(in_turn(ranks_of(rows, BUDGET, 7, seed=1, **options)))
    assert (len(batches), hashlib.sha256(str(batches).encode()).hexdigest()[:16]) == (count, digest)


def test_batches_are_full_and_their_rows_seldom_meet_again():
    lengths = np.random.default_rng(0).lognormal(3, 0.8, 20_000).astype(int).clip(1, 256)
    loader = rl.Loader(with_numbers(lengths), rl.Budget("tokens", 256))
    first, second = numbers(loader), numbers(loader)
    assert lengths.sum() > 0.97 * sum(len(own) * lengths[own].max() for own in first)
    pairs = [
        {pair for own in one for pair in itertools.combinations(sorted(own), 2)}
        for one in (first, second)
    ]
    assert len(pairs[0] & pairs[1]) < 0.08 * len(pairs[0])


@pytest.mark.parametrize("seed", range(30))
def test_it_resumes_on_any_number_of_ranks(rows, seed):
    rng = np.random.default_rng(seed)
    some = rows.subset(slice(int(rng.integers(0, 90))))
    budget = rl.Budget("tokens", int(rng.choice([60, 200])))
    whole, seen, state = numbers(rl.Loader(some, budget)), [], None
    for steps in *rng.integers(1, 4, 2).tolist(), None:
        loaders = ranks_of(some, budget, int(rng.integers(1, 12)), state)
        to_come = len(loaders[0]._steps_to_come())
        steps = steps and min(steps, to_come)
        batches, left = numbers(in_turn(loaders, steps)), len(some) - sum(map(len, seen))
        assert all(batches) or left < to_come * len(loaders)
        assert all(len(own) * max(1, *LENGTHS[own]) <= budget.items for own in batches if own)
        seen, state = seen + batches, loaders[0].state_dict()
        assert all(one.state_dict() == state for one in loaders)
    assert list(itertools.chain(*seen)) == list(itertools.chain(*whole))


@pytest.mark.parametrize(
    ("lengths", "ranks", "sizes"),
    [
        ([1] * 12, 3, [4, 4, 4]),
        ([1] * 13, 3, [4, 4, 1, 1, 2, 1]),
        ([1] * 4, 3, [1, 1, 2]),
        ([4, 4, 4, 4, 1, 1], 3, [1] * 6),
        ([4, 4, 4, 4], 3, [1, 1, 1, 1, 0, 0]),
        ([0, 0], 3, [1, 1, 0]),
        ([], 3, []),
    ],
)
def test_batches_are_split_and_empty_only_if_they_must_be(lengths, ranks, sizes):
    loaders = ranks_of(with_numbers(lengths).padded(), rl.Budget("tokens", 4), ranks, shuffle=False)
    assert [len(batch["tokens"]) for batch in in_turn(loaders)] == sizes
    assert len(loaders[0]) * ranks == len(sizes)


def test_drop_last_drops_the_partial_step(rows):
    whole = numbers(rl.Loader(rows, BUDGET))
    assert len(whole) % 7
    assert (
        numbers(in_turn(ranks_of(rows, BUDGET, 7, drop_last=True))) == whole[: len(whole) // 7 * 7]
    )


def test_a_matrix_of_fixed_width_counts_as_that_width(rows):
    batches = list(rl.Loader(rows.padded(length=64), BUDGET))
    assert sorted({batch["tokens"].shape for batch in batches}) == [(1, 64), (3, 64)]


def test_a_loader_pickles_and_transforms(rows):
    loader = pickle.loads(pickle.dumps(rl.Loader(rows.padded(), BUDGET)))
    transformed = rl.Loader(rows, BUDGET, transform=lambda batch, rng: batch["i"].tolist())
    assert numbers(loader) == list(transformed)


def test_a_state_is_refused_by_another_budget(rows):
    (loader,), plain = ranks_of(rows.padded(), BUDGET, 1), rl.Loader(rows, 5)
    next(iter(loader))
    state = loader.state_dict()
    assert (state["version"], state["budget"]) == (2, 200)
    with refused(ValueError, "saved with a budget of 200, but this loader has a budget of 300"):
        rl.Loader(rows.padded(), rl.Budget("tokens", 300)).load_state_dict(state)
    with refused(ValueError, "this loader has no budget"):
        plain.load_state_dict(state)
    with refused(ValueError, "saved with no budget"):
        loader.load_state_dict(plain.state_dict())
    with refused(ValueError, "other padded lengths"):
        rl.Loader(rows.padded(multiple_of=8), BUDGET).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: rl.Loader(rows, rl.Budget("tokens", 50)), "'tokens' has 52 items in row 30"),
        (lambda rows: rl.Loader(rows.padded(multiple_of=32), rl.Budget("tokens", 60)), "to 64,"),
        (lambda rows: rl.Loader(rows, rl.Budget("i", 50)), "'i' holds one int64"),
        (lambda rows: rl.Loader(rows, rl.Budget("token", 50)), "Did you mean 'tokens'"),
        (lambda rows: rl.Loader(rows, BUDGET, shuffle="block"), "neither order= nor"),
        (lambda rows: rl.Loader(rows, BUDGET, order=range), "neither order= nor"),
        (lambda rows: rl.Loader(rl.mix({"a": rows}), BUDGET), "takes no Budget"),
        (lambda rows: rl.Budget(200, "tokens"), "name first"),
        (lambda rows: rl.Budget("tokens", 0), "at least 1"),
    ],
)
def test_what_cannot_work_is_refused(rows, make, message):
    with refused(ValueError, message):
        make(rows)


@pytest.mark.parametrize(
    "view",
    [
        lambda rows: rows.sequences(32, seed=1),
        lambda rows: rows.sequences(32, mode="best_fit"),
        lambda rows: rows.padded(length=64, mask="mask"),
        lambda rows: rows.padded(mask="mask", side="left"),
    ],
)
def test_a_mixture_of_views_resumes_on_other_ranks(view):
    sources = {"web": view(documents(LENGTHS[:150])), "code": view(documents(LENGTHS[300:340]))}
    mixed = rl.mix(sources, weights={"web": 1, "code": 2}, label="source")
    before = ranks_of(mixed, 4, 3)
    batches = in_turn(before, 2)
    batches += in_turn(ranks_of(mixed, 5, 2, before[0].state_dict()))

    def rows_of(batches):
        each = (zip(one["source"], one["tokens"], strict=True) for one in batches)
        return [(source, own[own > 0].tolist()) for one in each for source, own in one]

    assert rows_of(batches) == rows_of(rl.Loader(mixed, 1))
    for batch in batches if sources["web"].features["tokens"].is_ragged else ():
        assert batch["mask"].any(0).all()
        assert np.array_equal(batch["mask"], batch["tokens"] > 0)
