"""A shuffled epoch onto a GPU, from host memory and from the device's own.

The peers get their shuffled indices for free. Like the Loader, some fetch a run of batches at once.
"""

import collections
from concurrent.futures import ThreadPoolExecutor

import torch

import rowlane as rl
from benchmarks import data
from benchmarks.gpu.devices import DEVICE, IS_GPU, pinned, taking_turns
from benchmarks.gpu.figures import OURS, speedup
from rowlane._bench.clicks import FEATURES
from rowlane._loader.orders.shuffled import Shuffled
from rowlane._records.layout import RECORDS
from rowlane._system.threads import thread_count

HOST_RUN_ROWS, DEVICE_RUN_ROWS = 1 << 16, 1 << 20


class ClickLog:
    """Packed, decoded on the host, and on the device in the order of a Loader's first epoch."""

    def __init__(self, count: int) -> None:
        dataset = rl.open(data.clicks_parquet(count))
        self.rows = dataset.pack(FEATURES)
        self.decoded = {name: torch.from_numpy(one) for name, one in dataset.read(FEATURES).items()}
        self.order = torch.from_numpy(Shuffled(count, 0, 0).rows(0, count))
        self.shuffled = {name: one.to(DEVICE)[self.order] for name, one in self.decoded.items()}

    def check(self, batches, count: int) -> None:
        """That they are the first `count` rows. Nothing waits, so memory is reused as in a loop."""
        got, start = {name: torch.zeros_like(one[:count]) for name, one in self.shuffled.items()}, 0
        for batch in batches:
            stop = start + len(batch["label"])
            for name, whole in got.items():
                assert (batch[name].dtype, batch[name].device) == (whole.dtype, DEVICE), name
                whole[start:stop] = batch[name]
            start = stop
        assert start == count
        for name, whole in got.items():
            assert torch.equal(whole, self.shuffled[name][:count]), f"{name} has wrong values"

    def contest(self, name: str, epochs: dict, rounds: int):
        for epoch in epochs.values():
            self.check(epoch(), len(self.rows))
        drained = {who: lambda e=epoch: collections.deque(e(), 0) for who, epoch in epochs.items()}
        return speedup(name, taking_turns(drained, rounds), len(self.rows))


def loading(rows, batch_size: int):
    return rl.Loader(rows, batch_size, device=DEVICE).__iter__


def in_runs(fetch, order, run_rows: int, batch_size: int, mapping=map):
    def epoch():
        for run in mapping(fetch, order.split(max(run_rows, batch_size))):
            if run_rows <= batch_size:
                yield run
                continue
            for batch in zip(*(one.split(batch_size) for one in run.values()), strict=True):
                yield dict(zip(run, batch, strict=True))

    return epoch


def on_threads(fetch, runs):
    """As `map`, with a bounded number of results ahead."""
    with ThreadPoolExecutor(thread_count()) as pool:
        ahead = collections.deque()
        for run in runs:
            ahead.append(pool.submit(fetch, run))
            if len(ahead) > thread_count() + 2:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def select_into(tensor, indices, out):
    torch.index_select(tensor, 0, indices, out=out)


def take_into(tensor, indices, out):
    """On the calling thread alone. Unless it may clip, NumPy buffers `out`."""
    tensor.numpy().take(indices.numpy(), 0, out.numpy(), "clip")


def sending(tensors, select):
    """Straight into pinned memory, which torch uses again once its copy has run."""

    def fetch(indices):
        batch = {}
        for name, one in tensors.items():
            out = torch.empty((len(indices), *one.shape[1:]), dtype=one.dtype, pin_memory=IS_GPU)
            select(one, indices, out)
            batch[name] = out.to(DEVICE, non_blocking=True)
        return batch

    return fetch


def from_host(sizes):
    log = ClickLog(sizes.rows)
    selecting, taking = (sending(log.decoded, one) for one in (select_into, take_into))
    for label, size in sizes.batches.items():
        epochs = {
            OURS: loading(log.rows, size),
            "index_select": in_runs(selecting, log.order, size, size),
            "in runs": in_runs(selecting, log.order, HOST_RUN_ROWS, size),
            # Last, so that torch's threads have stopped spinning by our next turn.
            "np.take on threads": in_runs(taking, log.order, HOST_RUN_ROWS, size, on_threads),
        }
        yield log.contest(f"from_host.{label}", epochs, sizes.rounds)


def from_device(sizes):
    log = ClickLog(sizes.rows)
    tensors = {name: one.to(DEVICE) for name, one in log.decoded.items()}
    rows, order = log.rows.to(DEVICE), log.order.to(DEVICE)

    def fetch(indices):
        return {name: one.index_select(0, indices) for name, one in tensors.items()}

    for label, size in sizes.batches.items():
        epochs = {
            OURS: loading(rows, size),
            "index_select": in_runs(fetch, order, size, size),
            "in runs": in_runs(fetch, order, DEVICE_RUN_ROWS, size),
        }
        yield log.contest(f"from_device.{label}", epochs, sizes.rounds)


def from_pinned(sizes):
    """The kernels of `rows.to`, with the records left in pinned memory, which a GPU can read."""
    log = ClickLog(sizes.rows)
    rows = log.rows.to(DEVICE)
    records = rows._on_device(DEVICE)._sections[RECORDS]
    records._words = pinned(records._words.cpu())
    for label, size in sizes.batches.items():
        epochs = {OURS: loading(rows, size), "fetch and copy": loading(log.rows, size)}
        yield log.contest(f"from_pinned.{label}", epochs, sizes.rounds)
