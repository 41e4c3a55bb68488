"""A shuffled epoch onto a GPU, from host memory and from the device's own."""

import torch

import rowlane as rl
from benchmarks.devices import DEVICE, taking_turns
from benchmarks.results import fastest, rate, ratio
from rowlane._bench.clicks import FEATURES, clicks

HOST_BATCH, DEVICE_BATCH = 4096, 65_536
BUFFERS = 4


def drain(batches):
    for _ in batches:
        pass


def pinned_copies(tensors, order, batch_size):
    """Straight into pinned buffers that take turns, with the copies on a stream of their own."""
    is_gpu = DEVICE.type == "cuda"
    api = torch.get_device_module(DEVICE)
    stream, events = api.Stream(), [api.Event() for _ in range(BUFFERS)]
    buffers = [
        {
            name: torch.empty((batch_size, *one.shape[1:]), dtype=one.dtype, pin_memory=is_gpu)
            for name, one in tensors.items()
        }
        for _ in range(BUFFERS)
    ]
    for step, indices in enumerate(order.split(batch_size)):
        event, own = events[step % BUFFERS], buffers[step % BUFFERS]
        event.synchronize()
        batch = {}
        with api.stream(stream):
            for name, one in tensors.items():
                taken = torch.index_select(one, 0, indices, out=own[name][: len(indices)])
                batch[name] = taken.to(DEVICE, non_blocking=True, copy=True)
            event.record()
        yield batch


def selected(tensors, order, batch_size):
    for indices in order.split(batch_size):
        yield {name: one.index_select(0, indices) for name, one in tensors.items()}


def contest(name, rows, batch_size, peers, rounds):
    def loader():
        return rl.Loader(rows, batch_size, device=DEVICE)

    for peer in peers.values():
        for ours, theirs in zip(loader(), peer(), strict=True):
            torch.get_device_module(DEVICE).synchronize()
            assert all(torch.equal(ours[feature], theirs[feature]) for feature in theirs)
    epochs = {name: lambda make=make: drain(make()) for name, make in peers.items()}
    seconds = taking_turns({"rowlane": lambda: drain(loader()), **epochs}, rounds)
    yield ratio(f"gpu.{name}.speedup", fastest(seconds, peers), seconds["rowlane"])
    yield rate(f"gpu.{name}.rowlane", len(rows), seconds["rowlane"])
    yield rate(f"gpu.{name}.peer", len(rows), fastest(seconds, peers))


def run(preset):
    """The peers get their shuffled indices for free."""
    dataset = rl.open(clicks(preset.large_rows))
    rows, decoded = dataset.pack(FEATURES), dataset.read(FEATURES)
    on_host = {name: torch.from_numpy(one) for name, one in decoded.items()}
    (epoch,) = rl.Loader(dataset.pack({"row": rl.row_index()}), len(rows))
    order = torch.from_numpy(epoch["row"])

    def plain():
        for batch in selected(on_host, order, HOST_BATCH):
            pinned = (one.pin_memory() if DEVICE.type == "cuda" else one for one in batch.values())
            yield dict(
                zip(batch, (one.to(DEVICE, non_blocking=True) for one in pinned), strict=True)
            )

    peers = {"plain": plain, "reused": lambda: pinned_copies(on_host, order, HOST_BATCH)}
    yield from contest("from_host", rows, HOST_BATCH, peers, preset.rounds)

    on_device, there = {name: one.to(DEVICE) for name, one in on_host.items()}, order.to(DEVICE)
    peers = {"index_select": lambda: selected(on_device, there, DEVICE_BATCH)}
    yield from contest("from_device", rows.to(DEVICE), DEVICE_BATCH, peers, 3 * preset.rounds)
