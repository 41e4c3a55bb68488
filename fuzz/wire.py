"""Fuzzes everything that parses a peer's bytes: python -m fuzz.wire -max_total_time=600

It needs atheris, and takes libFuzzer's flags. The tests run `check` on seeded mutants.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np

from rowlane._errors import Error
from rowlane._system.memory import address
from rowlane._transfer import wire
from rowlane._transfer.handshake import Ticket
from rowlane._transfer.lists.blocks import Blocks, ByteRanges
from rowlane._transfer.moving.copy import copy_flat
from rowlane._transfer.moving.walk import Origin, PlacedBlocks
from rowlane._transfer.wire import Description, PeerRequest, Storage, Verb
from rowlane.nixl import DRAM_SEG, _lists, _remotes, nixlRegDList

TABLE = np.random.default_rng(0).integers(256, size=4096, dtype=np.uint8)
GRANTED = [(0, 1000), (900, 2000), (3000, 4096)]
MAX_COMPARED = 2000
EDGES = [0, 1, 2, 255, 4095, 4096, 4097, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, 2**63, 2**64 - 1]


def listed_blocks(blocks: Blocks) -> list[tuple[int, int]]:
    """Each one's start and stop."""
    listed = []
    for row in blocks.table.tolist():
        start, size, stride, count = *row, *(blocks.length, 0, 1)[len(row) - 1 :]
        listed += [(start + n * stride, start + n * stride + size) for n in range(count)]
    return listed


def serve(message: bytes) -> None:
    """Parses, checks and reads as an owner does, and holds each step to plain Python integers."""
    _, parts, blocks, payload = wire.decode(np.frombuffer(bytearray(message), np.uint8))
    if blocks is None:
        wire.decode_names(payload)
        return
    if blocks.count > MAX_COMPARED:
        return
    listed = listed_blocks(blocks)
    for _, unit in parts[:3]:
        inside = all(
            any(low <= start * unit <= stop * unit <= high for low, high in GRANTED)
            for start, stop in listed
        )
        assert inside == (ByteRanges(*np.array(GRANTED).T).first_outside(blocks, unit) is None)
        if inside:
            data = PlacedBlocks(blocks, [Origin(address(TABLE), unit)])
            copy_flat(data, out := np.empty(data.nbytes, np.uint8), is_gather=True)
            assert out.tobytes() == b"".join(TABLE[a * unit : b * unit] for a, b in listed)


PARSERS = [
    serve,
    lambda data: wire.decode_reply(data, "it"),
    lambda data: wire.decode_descriptions(data, 2),
    lambda data: wire.decode_exports(data, 1),
    Ticket.decode,
    _remotes.decode_metadata,
    _lists.deserialize,
]


def check(data: bytes) -> bool:
    """Whether the parser that the first byte picks accepts the rest. Only `rl.Error` may refuse."""
    try:
        PARSERS[data[0] % len(PARSERS) if data else 0](data[1:])
    except Error:
        return False
    return True


def requests(numbers=(1, 2, 3)) -> list[bytes]:
    lists = [
        Blocks(np.array([[0], [40], [8]]), 8),
        Blocks(np.array([[3000, 16], [3, 0], [990, 10]])),
        Blocks(np.array([[5, 3, 100, 9], [800, 50, 110, 3]])),
    ]
    made = [
        PeerRequest(Verb.DESCRIBE, payload=b"open\0shut"),
        PeerRequest(Verb.NOTIFY, payload=b"done"),
    ]
    for number, blocks in zip(numbers, lists, strict=True):
        made += [PeerRequest(verb, [(number, 1)]) for verb in (Verb.MAP, Verb.CONFIRM)]
        parts, data = [(number, 1), (numbers[0], 1)], TABLE[: 2 * blocks.total].tobytes()
        made += [PeerRequest(verb, parts, blocks) for verb in (Verb.READ, Verb.WRITE, Verb.GET)]
        made.append(PeerRequest(Verb.PUT, parts, blocks, data))
    return [
        head + (b"" if tail is None else tail.tobytes()) for head, tail in map(wire.encode, made)
    ]


def seeds() -> list[bytes]:
    ticket = Ticket("127.0.0.1", 1, False, bytes(16), bytes(32)).encode()
    others = [
        b"\2there is no region",
        wire.encode_descriptions([Description(1, 64, 4, True, Storage.SHARED, "float32[4]")] * 2),
        wire.encode_exports(1, [wire.Export(4096, 0, b"metadata")]),
        ticket,
        _remotes.encode_metadata("name", ticket, *[np.array([[4096, 64, 0]])] * 2),
        _lists.serialize(nixlRegDList(DRAM_SEG, [(1, 2, 3, "a"), (4, 5, 6, "bc")])),
    ]
    return [b"\0" + one for one in requests()] + [
        bytes([parser]) + one for parser, one in enumerate(others, 1)
    ]


def mutants(originals: list[bytes], count: int, *, seed):
    """With flipped bits, words at the edges of their ranges, and cuts."""
    rng = random.Random(seed)
    for _ in range(count):
        data = bytearray(rng.choice(originals))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            match rng.randrange(8):
                case 0:
                    del data[at + 1 :]
                case 1 | 2 | 3:
                    data[at] ^= 1 << rng.randrange(8)
                case _:
                    at += (len(data) - at) % 8
                    data[at : at + 8] = rng.choice(EDGES).to_bytes(8, "little")
        yield bytes(data)


def main() -> None:
    import atheris

    for seed in seeds():  # compiles the kernels, which Numba cannot do from instrumented code
        check(seed)
    for mutant in mutants(seeds(), 5000, seed=0):
        check(mutant)
    parsing = [wire.decode, wire.decode_names, wire.decode_reply, wire._records, wire._require]
    parsing += [Blocks.__init__, ByteRanges.first_outside, Ticket.decode, serve]
    for function in *parsing, _remotes.decode_metadata, _lists.deserialize:
        atheris.instrument_func(function)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds()):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, corpus], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
