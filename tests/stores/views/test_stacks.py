"""Views compose in any order. Sharded rows pass the same checks in `rank_jobs`."""

import pytest
import view_stacks
from store_kinds import Decoded, assert_takes
from view_stacks import STEPS, assert_describes, assert_pickles, assert_resumes, random_stack

import rowlane as rl
from rowlane._loader import passes


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs")
    return view_stacks.foundation(lambda data, names: data.pack(names, path=folder / min(names)))


@pytest.fixture(scope="module")
def in_python():
    return view_stacks.foundation(lambda data, names: rl.Rows(Decoded(data, data.fit(names))))


@pytest.mark.parametrize("seed", range(6 * len(STEPS)))
def test_a_stack_equals_its_model(packed, seed, monkeypatch):
    monkeypatch.setattr(passes, "gains_by_it", lambda store, kind: True)  # so "block" reads ahead
    stack = random_stack(packed, seed)
    print(stack.story)
    assert stack.rows._store.native is not None
    assert_describes(stack)
    assert_takes(stack.rows, stack.take, 300)
    assert_pickles(stack)
    assert_resumes(stack, [True, "block", False][seed // len(STEPS) % 3])


@pytest.mark.parametrize("seed", range(2 * len(STEPS)))
def test_a_stack_once_its_unpacks_are_compiled(packed, seed):
    stack = random_stack(packed, 1000 + seed, depth=2)
    print(stack.story)
    stores = [stack.rows._store]
    for store in stores:
        stores += store.children
        if store.mapped_records:
            store.mapped_records.specialise()
    assert_takes(stack.rows, stack.take, 300)


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_a_stack_over_a_store_that_waits_in_python(in_python, seed):
    stack = random_stack(in_python, seed, depth=3)
    print(stack.story)
    assert_takes(stack.rows, stack.take, 300)
    assert_resumes(stack, True)
