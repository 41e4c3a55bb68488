"""A Loader's saved state, and what must hold for it to resume."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import NamedTuple, NotRequired, TypedDict, cast

from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.fitted import Features, definition
from rowlane._loader.cursor import Progress
from rowlane._stores import digests
from rowlane._stores.store import Store

VERSION, MIXTURE_VERSION, BUDGET_VERSION, BLOCK_VERSION = 1, 2, 2, 2
_NEEDED = ("version", "seed", "shuffle", "epoch", "position")


class Sample(TypedDict):
    bounds: list[int]
    """Where each concatenated pack begins, and then the number of rows."""
    run: int
    digests: dict[str, str]
    """From a digest of each feature's definition to one of its values."""
    first: NotRequired[dict[str, str]]
    """The same for the `first_rows` alone, by which they are found among more rows."""
    first_rows: NotRequired[int]


class Source(TypedDict):
    """One of a mixture's."""

    rows: int
    label: int
    place: int
    sample: Sample


class State(TypedDict):
    version: int
    rows: NotRequired[int]
    seed: int
    shuffle: bool | str
    epoch: int
    position: int
    batches: NotRequired[int]
    sample: NotRequired[Sample]
    order: NotRequired[str]
    """In mid-epoch, a digest of what `order(epoch)` gave."""
    budget: NotRequired[int]
    block: NotRequired[int]
    """The rows of a block, unless they are 4,096."""
    length: NotRequired[int]
    sources: NotRequired[dict[str, Source]]
    """A mixture has these two in place of `rows` and `sample`."""


class Identity(NamedTuple):
    rows: int
    seed: int
    shuffle: bool | str


class Sampled(NamedTuple):
    """What a state's sample needs of the rows, which may be closed by the time it is asked for."""

    bounds: list[int]
    run: int
    features: Features
    digests: dict[str, str]
    first_rows: int
    of_first_run: dict[str, str]

    @classmethod
    def of(cls, store: Store, within: Store | None = None, first: int = 0) -> Sampled:
        """Its rows may be read `within` another store, where they begin at `first`."""
        bounds, run = store.bounds, digests.run_rows_for(store)
        found = (within or store).sample_digests(tuple(first + one for one in bounds), run)
        first_file_rows = next(filter(None, store.file_starts), store.rows)
        first_rows, of_first_run = min(run, first_file_rows), {}
        if within is None:
            (of_first_run,) = digests.of_runs(store, [0], first_rows)
        return cls(bounds, run, store.features, found, first_rows, of_first_run)

    def by_definition(self) -> Sample:
        names = {
            definition(feature): name
            for name, feature in self.features.items()
            if any(leaf.sources for leaf in feature.leaves)  # a row's number changes with its pack
        }
        own = {key: self.digests[name] for key, name in names.items()}
        sample = Sample(bounds=self.bounds, run=self.run, digests=own)
        if self.of_first_run:
            sample["first"] = {key: self.of_first_run[name] for key, name in names.items()}
            sample["first_rows"] = self.first_rows
        return sample


def saved(identity: Identity, progress: Progress, sample: Sample, order: str | None) -> State:
    state = State(
        version=VERSION,
        rows=identity.rows,
        seed=identity.seed,
        shuffle=identity.shuffle,
        epoch=progress.epoch,
        position=progress.position,
        batches=progress.batches,
        sample=cast(Sample, {key: copy.copy(one) for key, one in sample.items()}),
    )
    if order is not None:
        state["order"] = order
    return state


def checked(
    state: Mapping[str, object], identity: Identity, store: Store, budget: int | None = None
) -> Progress:
    """Where a state resumes, if it fits this Loader."""
    check_keys(state, {"seed": identity.seed, "shuffle": identity.shuffle}, is_mixture=False)
    if state.get("budget") != budget:
        then, now = (
            f"a budget of {n!r}" if n else "no budget" for n in (state.get("budget"), budget)
        )
        raise ArgumentError(
            f"the state was saved with {then}, but this loader has {now}, so it would repeat or "
            "skip rows. Build the loader as before, or begin an epoch with set_epoch."
        )
    rows = whole_number("the state's rows", state["rows"], 0)
    progress = progress_of(state, 2**63 - 1 if identity.shuffle == "order" else rows)
    if rows > identity.rows:
        raise _other("rows", rows, identity.rows)
    if (has_grown := rows < identity.rows) and progress.position:
        raise ArgumentError(
            f"the state was saved within an epoch over rows={rows}, but this loader has "
            f"rows={identity.rows}, so it would repeat or skip rows. Finish that epoch over "
            f"rows.subset(slice({rows})). A state from after its loop then loads over all."
        )
    sample = cast(Sample, state.get("sample"))
    name = changed_feature(sample, store) if "sample" in state else None
    if name is not None and has_grown:
        if _is_chosen_by_position(store) or _was_packed_by_position(store):
            cause = (
                " If new files sort among the old, as 10 does before 9, a split or subset by "
                "position now holds rows that it left out before. Name them so that they sort last."
            )
        elif _holds_first_run(sample, store):
            return progress
        else:
            cause = ""
        raise ArgumentError(
            f"the {rows:,} rows over which the state was saved were not found among these: feature "
            f"{name!r} has other values here.{cause} To go on all the same, call "
            f"set_epoch({progress.epoch}) in place of loading the state."
        )
    if name is not None:
        raise ArgumentError(
            f"the state was saved over other rows, or these in another sequence: feature "
            f"{name!r} has other values here, so it would repeat or skip rows. Open the files, "
            "and concatenate the packs, in the same order as before. For new data, begin an "
            "epoch with set_epoch in place of loading the state."
        )
    return progress


def check_keys(
    state: Mapping[str, object], identity: Mapping[str, object], *, is_mixture: bool
) -> None:
    if isinstance(state, Mapping):
        if state.get("version", VERSION) not in (VERSION, MIXTURE_VERSION):
            raise ArgumentError(
                f"the state has version {state['version']!r}, and this release reads versions up "
                f"to {MIXTURE_VERSION}. Upgrade rowlane."
            )
        if ("rows" if is_mixture else "sources") in state:
            raise ArgumentError(
                "only one of the state and this loader is of a mixture, whose orders are its own, "
                "so it would repeat or skip rows. Build the loader as before. To add sources "
                "later, begin with an rl.mix of one."
            )
    needed = [*_NEEDED, *(("length", "sources") if is_mixture else ("rows",))]
    if not isinstance(state, Mapping) or not state.keys() >= set(needed):
        raise ArgumentTypeError(f"a loader's state is a dict with the keys {needed}")
    for name, own in identity.items():
        if state[name] != own:
            raise _other(name, state[name], own)


def _other(name: str, then: object, now: object) -> ArgumentError:
    return ArgumentError(
        f"the state was saved with {name}={then!r}, but this loader has {name}={now!r}, so it "
        "would repeat or skip rows. Build the loader as before."
    )


def progress_of(state: Mapping[str, object], length: int) -> Progress:
    return Progress(
        whole_number("the state's epoch", state["epoch"], 0),
        whole_number("the state's position", state["position"], 0, length),
        whole_number("the state's batches", state.get("batches", 0), 0),
    )


def changed_feature(
    sample: Sample, store: Store, within: Store | None = None, first: int = 0
) -> str | None:
    """One whose definition is the same, and whose values are not. See `Sampled.of`."""
    try:
        bounds = [first + whole_number("a bound", one, 0, store.rows) for one in sample["bounds"]]
        run, then = whole_number("a run", sample["run"], 1, 1024), dict(sample["digests"])
        if any(start > stop for start, stop in itertools.pairwise(bounds)):
            raise ValueError("the bounds do not rise")
    except (LookupError, TypeError, ValueError) as error:
        raise ArgumentError(f"the state's sample of the rows is damaged: {error!r}") from error
    return _differing(then, (within or store).sample_digests(tuple(bounds), run), store.features)


def _differing(then: Mapping[str, str], now: Mapping[str, str], features: Features) -> str | None:
    """The digests are by definition, and by name."""
    changed = (
        name for name, own in now.items() if then.get(definition(features[name]), own) != own
    )
    return next(changed, None)


def _holds_first_run(sample: Sample, store: Store) -> bool:
    """Whether a pack or shard begins with the rows that the sample's began with."""
    if not isinstance(then := sample.get("first"), dict):
        return False
    rows = whole_number("the state's first_rows", sample.get("first_rows"), 0, sample["run"])
    each = digests.of_runs(store, store.file_starts, rows)
    return any(_differing(then, now, store.features) is None for now in each)


def _is_chosen_by_position(store: Store) -> bool:
    """Whether it has only some of another's rows, and no key has chosen those."""
    return not store.sides and any(
        (store.rows < one.rows and store.features == one.features) or _is_chosen_by_position(one)
        for one in store.children
    )


def _was_packed_by_position(store: Store) -> bool:
    return store.is_split_by_position or any(map(_was_packed_by_position, store.children))


def check_lightning_resume(start: Progress, step_rows: int, left: int, length: int) -> None:
    """Lightning ends an epoch after `length` batches, counting those before the checkpoint."""
    if start.batches:
        drops_rows = left > max(0, length - start.batches)
    else:  # a state without a count, which only its position can betray
        drops_rows = left > 0 and start.position % step_rows > 0
    if drops_rows:
        raise ArgumentError(
            f"this checkpoint is from the middle of epoch {start.epoch}, and was saved with fewer "
            f"rows a step than the {step_rows:,} of now. Lightning counts batches, so it would end "
            "the epoch early and drop rows. Resume with the same batch_size times number of "
            "ranks, or from a checkpoint at the end of an epoch."
        )
