"""Random histories of a job's Loaders, against a model of the manual's rules for epochs."""

import itertools
import json

import hypothesis
import pytest
from hypothesis import strategies as st
from support import numbered

import rowlane as rl
from rowlane._loader.orders.shuffled import Shuffled

ROWS = 24  # whole steps at every size below, so that the model need not share out a last one
SIZES = st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 4]))
ACTIONS = st.one_of(
    st.just(("take", None)),
    st.tuples(st.just("take"), st.integers(1, 7)),
    st.tuples(st.just("peek"), st.integers(0, 2), st.integers(1, 6)),
    st.tuples(st.just("set_epoch"), st.integers(0, 3)),
    st.just(("save",)),
    st.tuples(st.just("restore"), SIZES),
)


class Model:
    def __init__(self, ranks, start=None):
        self.ranks, self.restored, self.peeks = ranks, start, 0
        self.next = self.state = start or (0, 0)

    def take(self, step_rows, steps):
        """The rows of a pass that is left after `steps` steps, or exhausted."""
        epoch, start = self.next
        stop = ROWS if steps is None else min(ROWS, start + steps * step_rows)
        is_peek = steps == 1 and stop < ROWS
        self.peeks = self.peeks + 1 if is_peek else 0
        if not (is_peek and self.peeks <= 4 and (self.ranks > 1 or self.restored)):
            self.next, self.restored = (epoch + 1, 0), None
        is_exhausted = steps is None or start + (steps - 1) * step_rows >= ROWS
        self.state = self.next if is_exhausted else (epoch, stop)
        return Shuffled(ROWS, 0, epoch).rows(start, stop).tolist()

    def set_epoch(self, epoch):
        resumes = self.restored and self.restored[0] == epoch
        self.next = self.state = self.restored if resumes else (epoch, 0)
        self.peeks = 0


@pytest.fixture(scope="module")
def rows():
    return numbered(ROWS)


class Job:
    def __init__(self, rows, ranks, batch_size, state=None):
        self.loaders = [
            rl.Loader(rows, batch_size, rank=rank, world_size=ranks) for rank in range(ranks)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state)
        self.step_rows = ranks * batch_size
        self.model = Model(ranks, state and (state["epoch"], state["position"]))
        self.lone_peeks = 0

    def take(self, steps):
        if steps == 1 and self.lone_peeks:
            return  # ranks that have peeked unequally often reach their limit apart
        passes = [list(itertools.islice(loader, steps)) for loader in self.loaders]
        got = [row for step in zip(*passes, strict=True) for one in step for row in one["i"]]
        assert got == self.model.take(self.step_rows, steps)
        self.lone_peeks = 0
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        assert (states[0]["epoch"], states[0]["position"]) == self.model.state

    def peek(self, rank, times):
        """One rank alone for as long as the rules allow, and otherwise all."""
        has_more = self.model.next[1] + self.step_rows < ROWS
        is_allowed = self.model.peeks + self.lone_peeks + times <= 4
        for _ in range(times):
            if 0 < rank < len(self.loaders) and has_more and is_allowed:
                next(iter(self.loaders[rank]))
                self.lone_peeks += 1
            else:
                self.take(1)

    def set_epoch(self, epoch):
        for loader in self.loaders:
            loader.set_epoch(epoch)
        self.model.set_epoch(epoch)
        self.lone_peeks = 0


@hypothesis.settings(max_examples=150)
@hypothesis.given(sizes=SIZES, history=st.lists(ACTIONS, min_size=4, max_size=14))
def test_any_history_follows_the_rules(rows, sizes, history):
    job, state = Job(rows, *sizes), None
    for action, *arguments in history:
        if action == "save":
            state = json.loads(json.dumps(job.loaders[0].state_dict()))
            assert (state["epoch"], state["position"]) == job.model.state
        elif action != "restore":
            getattr(job, action)(*arguments)
        elif state and (ROWS - state["position"]) % (arguments[0][0] * arguments[0][1]) == 0:
            job = Job(rows, *arguments[0], state)
    job.take(None)
