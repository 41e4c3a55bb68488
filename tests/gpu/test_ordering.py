"""No memory is used again, pinned or on the device, while a stream that lags still needs it."""

import numpy as np
import pytest
import torch
from documents import documents
from gpu_checks import GPU
from spans import spans_of
from support import numbered, write_parquet

import rowlane as rl
from rowlane._loader import device as device_pass

BATCH = 256
COUNT = 100 if GPU else 3
"""Of batches: on a GPU, many more than are ever in flight."""


@pytest.fixture(params=["default", "own"])
def lag(request, device):
    """Keeps the current stream busy for some milliseconds."""
    stream = torch.cuda.Stream(device) if request.param == "own" else None
    with torch.cuda.stream(stream):
        yield lambda milliseconds=5: torch.cuda._sleep(milliseconds * 2_000_000)


def late_copies(batches, lag):
    """Each batch is dropped long before the device copies it."""
    copies = []
    for batch in batches:
        lag()
        copies.append(batch["i"].clone())
    return torch.cat(copies).tolist()


@pytest.mark.parametrize("transform", [None, lambda batch, rng: {"i": batch["i"] + 0}])
def test_a_loaders_batch_outlives_its_use(device, placed, lag, transform, monkeypatch):
    for name in "STAGED_RUN_BYTES", "RESIDENT_RUN_BYTES":
        monkeypatch.setattr(device_pass, name, 8 * BATCH)
    rows = placed(numbered(COUNT * BATCH))
    loader = rl.Loader(rows, BATCH, shuffle=False, device=device, transform=transform)
    for _ in range(2 if GPU else 1):  # compiling would let the stream catch up
        assert late_copies(loader, lag) == list(range(len(rows)))


def test_takes_keep_their_pinned_memory_until_it_is_copied(device, placed, lag):
    rows, every = placed(numbered(COUNT * BATCH)), np.arange(COUNT * BATCH)
    rows.take([0], device=device)
    lag(500)
    batches = [rows.take(some, device=device)["i"] for some in every.reshape(COUNT, -1)]
    assert torch.cat(batches).tolist() == every.tolist()


def test_moved_rows_outlive_a_take_on_another_stream(device, lag):
    rows = numbered(BATCH)
    with torch.cuda.stream(other := torch.cuda.Stream(device)):
        moved = rows.to(device)
    moved.take([0], device=device)
    lag(200)
    got = moved.take(range(BATCH), device=device)["i"]
    del moved
    with torch.cuda.stream(other):  # these would get the memory of its records, and of their layout
        _overwriting = [torch.zeros(size, device=device) for size in (1, 128, 256) * 8]
    assert got.tolist() == list(range(BATCH))


def test_reading_follows_what_the_caller_has_queued(device, lag, tmp_path):
    every = np.arange(COUNT * BATCH)
    for number, some in enumerate(every.reshape(COUNT, -1)):
        write_parquet(tmp_path / f"{number:03}.parquet", {"i": some})
    dataset = rl.open(tmp_path)
    out = dataset.read(["i"], device=device)
    lag(500)
    out["i"].zero_()
    assert dataset.read(["i"], out=out, device=device)["i"].tolist() == every.tolist()
    assert late_copies(dataset.scan(["i"], batch_rows=BATCH, device=device), lag) == every.tolist()


@pytest.mark.parametrize("kind", ["lists", "padded", "sequences"])
def test_a_loader_never_waits_for_the_models_stream(device, placed, kind):
    rows = placed(documents([3, 14, 0, 9]))
    rows = {"lists": rows, "padded": rows.padded(), "sequences": rows.sequences(8)}[kind]
    loader = rl.Loader(rows, 4, shuffle=False, device=device)
    for _ in range(3 if GPU else 1):  # compiling and a first allocation may wait
        list(loader)
    torch.cuda._sleep(4 * 10**9)
    (model := torch.cuda.Event()).record()
    assert len(list(loader)) == 1
    assert not model.query()


def test_a_commands_result_outlives_its_use(device, lag):
    with rl.Queue(device=device) as queue:
        made = queue.submit(lambda: torch.full((BATCH,), 7, device=device)).result()
    lag(200)
    copy = made.clone()
    del made
    assert copy.tolist() == [7] * BATCH


def test_a_traced_loader_marks_its_copies(device):
    loader = rl.Loader(numbered(BATCH), BATCH, device=device)
    assert spans_of("copy", lambda: list(loader))[0] == {"bytes": BATCH + 8}
