"""What is assumed of CPython's, NumPy's, torch's and DLPack's memory, and the plain ways round."""

import sys

import numpy as np
import pytest
import torch
from support import refused
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import rowlane as rl
from rowlane._compile import cpython, ndarray
from rowlane._index.cpu import shortcut
from rowlane._system import fork_join
from rowlane._system.memory import address
from rowlane._torch import fields, objects, private
from rowlane._transfer.lists import cpu

KNOWN_LAYOUT = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="an older torch lays tensors out otherwise"
)


@pytest.fixture
def unlearnt(monkeypatch):
    """As in a new process, where the shortcut is shut and knows no type."""
    for name in "add", "copy":
        monkeypatch.setattr(shortcut, name, shortcut._decline)
    known, tensor_types = objects._known.copy(), objects.tensor_types.copy()
    for name in "learn_arrays", "learn_tensors":
        monkeypatch.setattr(objects, name, getattr(objects, name).__wrapped__)
    objects._known.fill(0)
    objects.tensor_types.clear()
    yield
    objects._known[:] = known
    objects.tensor_types.clear()
    objects.tensor_types.update(tensor_types)


def takes_the_shortcut(wrap):
    """Also checks that the results are right, whichever way they come."""
    table, indices, values = wrap(np.zeros(3)), wrap(np.array([2, 0, 2])), wrap(np.ones(3))
    for turn in 1, 2:
        rl.scatter_add(table, indices, values)
        assert rl.gather(table, indices).tolist() == [2 * turn, turn, 2 * turn]
    adds = shortcut.scatter_add(table, indices, values)
    assert shortcut.gather_into(table, indices, values) == adds
    return adds


def test_the_assumptions_hold_here(unlearnt):
    assert takes_the_shortcut(np.asarray)
    assert takes_the_shortcut(torch.from_numpy)


@pytest.mark.parametrize(
    ("module", "names", "shift"),
    [
        (ndarray, "DATA RANK DTYPE FLAGS KIND BYTE_ORDER ITEM_SIZE", -1),
        (ndarray, "SHAPE", 8),  # where the strides are
        (cpython, "_TYPE_FIELD _SIZE_FIELD _ITEMS_FIELD", -1),
    ],
)
def test_a_wrong_offset_is_noticed(module, names, shift, monkeypatch):
    for name in names.split():
        assert module._is_as_assumed()
        with monkeypatch.context() as patch:
            patch.setattr(module, name, getattr(module, name) + shift)
            assert not module._is_as_assumed(), name


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (ndarray, "IS_AS_ASSUMED", False),
        (ndarray, "_ARRAY_TYPE_SLOT", 3),
        (cpython, "CAN_BORROW", 0),
    ],
)
def test_python_describes_the_operands_where_kernels_cannot(
    module, name, value, unlearnt, monkeypatch
):
    monkeypatch.setattr(module, name, value)
    assert not takes_the_shortcut(np.asarray)
    assert not takes_the_shortcut(torch.from_numpy)


@pytest.mark.parametrize(("name", "value"), [("_DL_VERSION", 2), ("_DL_RANK", 8)])
def test_tensors_of_another_dlpack_go_the_long_way(name, value, unlearnt, monkeypatch):
    assert takes_the_shortcut(np.asarray)  # first, so that no kernel compiles with a wrong offset
    monkeypatch.setattr(objects, name, value)
    assert not takes_the_shortcut(torch.from_numpy)


def test_an_address_needs_no_offset(monkeypatch):
    array = np.arange(9)[4:]
    monkeypatch.setattr(ndarray, "IS_AS_ASSUMED", False)
    monkeypatch.setattr(ndarray, "DATA", 0)
    assert address(array) == array.__array_interface__["data"][0]


def test_lists_are_read_by_python_where_kernels_cannot(monkeypatch):
    monkeypatch.setattr(cpython, "CAN_BORROW", False)
    for name in "read_integers", "read_tuples":
        monkeypatch.delattr(cpu, name)
    assert list(rl.Descriptors([(0, 1), (8, 2)])[[1, 0]]) == [(8, 2), (0, 1)]


def test_threads_are_our_own_where_torchs_library_is_not_found(monkeypatch):
    monkeypatch.setenv("ROWLANE_THREADS", str(torch.get_num_threads()))
    monkeypatch.setattr(fork_join, "_openmp", fork_join._openmp.__wrapped__)
    if torch.backends.openmp.is_available() and sys.platform == "linux":
        assert fork_join.threads_for(1 << 30)[1] != 0
    monkeypatch.setattr(torch, "__path__", ["absent"])
    assert fork_join.threads_for(1 << 30)[1] == 0
    assert rl.gather(np.ones((2, 512)), np.arange(2048) % 2).all()


@KNOWN_LAYOUT
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_wrong_offset_in_a_tensor_is_noticed(shift, monkeypatch):
    monkeypatch.setattr(fields, "_learnt", fields._learnt.copy())
    names = "_IMPL _STORAGE _AUTOGRAD _VERSION _RANK _SHAPE _OFFSET _TYPE _KEYS _DATA _BYTES"
    for name in (*names.split(), "_STORAGE_FLAGS", "_COUNT", "_INLINE_RANK"):
        assert fields.learn(objects._type_words())
        with monkeypatch.context() as patch:
            patch.setattr(fields, name, getattr(fields, name) + shift)
            assert not fields.learn(objects._type_words()), name


@pytest.fixture(params=[pytest.param("fields", marks=KNOWN_LAYOUT), "dlpack"])
def either_reader(request, unlearnt, monkeypatch):
    if request.param == "dlpack":
        monkeypatch.setattr(fields, "_is_as_assumed", lambda *probes: False)
    assert takes_the_shortcut(torch.from_numpy)
    assert bool(objects._known[objects._FIELDS]) == (request.param == "fields")


def test_a_tensor_that_copies_on_write_keeps_its_twin_apart(either_reader):
    table, first = torch.ones(3).double(), torch.tensor([0])
    twins = [table._lazy_clone() for _ in range(2)]
    rl.scatter_add(twins[0], first, table.new_ones(1))
    rl.gather(table.new_zeros(1), first.repeat(3), out=twins[1])
    assert [one.tolist() for one in (table, *twins)] == [[1, 1, 1], [2, 1, 1], [0, 0, 0]]


@pytest.mark.parametrize("rank", [1, 5, 6, 9])
def test_views_of_any_rank_are_read_in_place(rank, either_reader):
    table = torch.arange(6.0).double().view(-1, *[1] * (rank - 1))[2:]
    indices, out = torch.tensor([9, 3, -4])[1:], torch.zeros_like(table)[2:]
    assert shortcut.gather_into(table, indices, out)
    assert out.flatten().tolist() == [5, 2]
    assert not shortcut.gather_into(table[::2], indices * 0, out)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_tangent_is_not_dropped(either_reader):
    plain, indices = torch.ones(3).double(), torch.tensor([2, 0, 1])
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(plain.clone(), plain)
        with refused(ValueError, "table carries a tangent"):
            rl.gather(dual, indices)
        with refused(ValueError, "values carries a tangent"):
            rl.scatter_add(plain, indices, dual)
        assert rl.gather(dual.detach(), indices).tolist() == [1, 1, 1]


RECORDERS = {
    "jit": torch.jit.trace,
    "make_fx": lambda function, example: make_fx(function)(example),
    "before dispatch": lambda function, example: make_fx(function, pre_dispatch=True)(example),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("record", RECORDERS.values(), ids=RECORDERS)
def test_a_recorded_graph_never_misses_a_call(unlearnt, record):
    table, indices = torch.arange(3.0), torch.tensor([2, 0, 1])
    for _ in "shut", "open":
        with refused(ValueError, "would miss this call"):
            record(lambda given: rl.gather(table, given), indices)
        with refused(ValueError, "would miss this call"):
            record(lambda given: rl.scatter_add(table, given, torch.ones(3)) or table, indices)
        rl.scatter_add(table, indices, rl.gather(table, indices))
    graph = record(lambda given: rl.nn.index(table, given), indices)
    assert graph(torch.tensor([1, 1, 2])).tolist() == [4, 4, 8]


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_dispatch_mode_shuts_the_shortcut_and_no_more(unlearnt, monkeypatch, has_keys):
    assert private.interception_keys()
    if not has_keys:
        monkeypatch.setattr(private, "_HAS_KEY", "gone")
    table, indices = torch.arange(3.0), torch.tensor([2, 0])
    out = rl.gather(table, indices)
    assert shortcut.gather_into(table, indices, out)
    with FlopCounterMode(display=False):
        assert not shortcut.gather_into(table, indices, out)
        assert rl.gather(table, indices).tolist() == [2, 0]


def test_signs_gradients_and_versions_are_seen(either_reader):
    table, indices = torch.ones(3).double(), torch.tensor([2])
    assert rl.gather(table._neg_view(), indices).tolist() == [-1]
    assert rl.gather(torch.arange(3).double(), indices._neg_view()).tolist() == [1]
    view = torch.nn.Parameter(table)[:]
    assert not shortcut.gather_into(view, indices, torch.zeros(1).double())
    with torch.no_grad():
        assert shortcut.gather_into(view, indices, torch.zeros(1).double())
    assert rl.gather(table, indices, out=torch.zeros(1).double())._version == 1
    with torch.inference_mode():
        unversioned = [torch.zeros(1).double(), torch.zeros(1).double()]
        assert shortcut.gather_into(table, indices, unversioned[0])
    unversioned[1].data = torch.zeros(1).double()
    rl.gather(table, indices, out=unversioned[1])
    assert torch.cat(unversioned).tolist() == [1, 1]
