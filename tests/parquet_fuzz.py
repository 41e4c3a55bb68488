"""Damaged Parquet files: what they start from, and what they may and may not lead to."""

import ctypes
import mmap
import random
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import parquet_cases
import pyarrow as pa
import pyarrow.parquet as pq
from fuzzing import is_a_bug

import rowlane as rl
from rowlane._features.guess import guess_features
from rowlane._formats.parquet import calls, cursors, memory, parts, reader
from rowlane._formats.parquet.cpu.records import SLACK
from rowlane._system.memory import address

MEMORY = 4 << 30
MOST_ROWS = 1 << 16  # a file may truthfully claim more, and then reading it all takes long
# Faults of ours. `SourceFile.reading` would word them as damage, and hide them.
BUGS = AssertionError, AttributeError, LookupError, TypeError, ArithmeticError, MemoryError
COLUMNS = "i1", "u8", "required", "f4", "flag", "money", "city", "url", "seen", "vector", "struct"

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _fenced(size, in_huge_pages=False):
    """Memory with just the slack that is promised, between pages whose touch is fatal."""
    size = size + SLACK + -size % 8
    whole = size + -size % mmap.PAGESIZE + 2 * mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, whole), np.uint8)
    for fence in 0, whole - mmap.PAGESIZE:
        assert _protect(address(block) + fence, mmap.PAGESIZE, 0) == 0
    return block[-mmap.PAGESIZE - size : -mmap.PAGESIZE]


def be_strict():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    memory.allocate = cursors.allocate = calls.allocate = _fenced
    calls.USUAL_PAGE_BYTES = 0
    parts.SMALLEST_PART, parts.MOST_WASTE, parts.PARTS_A_FILE = 100, 100, 2


def seeds(writers):
    table = parquet_cases.table(300)
    with tempfile.TemporaryDirectory() as folder:
        for writer in writers:
            for name in COLUMNS:
                parquet_cases.WRITERS[writer](table.select([name]), f"{folder}/a")
                yield Path(folder, "a").read_bytes()


def exercise(path):
    """Whether the file gave values, which are pyarrow's if that has any. Or else an `rl.Error`."""
    try:
        dataset = rl.open(path)
        if len(dataset) > MOST_ROWS:
            return False
        if features := guess_features(dataset.schema, None, 0, hashes=True)[0]:
            dataset.read(features)
        ours = dataset.to_arrow()
    except rl.Error as error:
        is_unnamed = isinstance(error, OSError) and path.name not in str(error)
        if is_unnamed or is_a_bug(error.__cause__, BUGS):
            raise
        return False
    try:
        theirs = pq.ParquetFile(path).read(use_threads=False)
        theirs.validate(full=True)
    except (OSError, pa.ArrowException):
        return True
    assert ours.equals(theirs) or repr(ours.to_pydict()) == repr(theirs.to_pydict())
    return True


def damaged(data, rng):
    """Mostly in the first pages' headers and levels, and in the description of the chunk."""
    data = bytearray(data)
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    for _ in range(rng.choice([1, 1, 2, 4])):
        start, stop = rng.choice([(4, 90), (4, footer), (4, footer), (footer, footer + 220)])
        at = rng.randrange(start, min(stop, len(data)))
        near = data[at] + rng.choice([-2, -1, 1, 2]) & 255
        data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), near, 0, 255, rng.randrange(256)])
    return data


if __name__ == "__main__":
    reader.FEWEST_BYTES = 0
    path, rounds, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(sys.argv[3])
    originals, outcomes = list(seeds(sys.argv[4:] or parquet_cases.WRITERS)), []
    be_strict()
    for seed in originals:
        for data in seed, *(damaged(seed, rng) for _ in range(rounds)):
            path.write_bytes(data)
            outcomes.append(exercise(path))
            assert outcomes[-1] or data is not seed
    print(sum(outcomes), len(outcomes))
