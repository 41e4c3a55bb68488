"""Damaged Vortex files: what they start from, and what they may and may not lead to."""

import itertools
import random
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import vortex
from fuzzing import is_a_bug
from vortex_cases import CASES, made
from vortex_files import one_column

import rowlane as rl
from rowlane._features.guess import guess_features

MEMORY = 4 << 30
MOST_VALUES = 1 << 20  # a file may truthfully claim more, and then reading it all takes long
# Faults of ours. `SourceFile.reading` would word them as damage, and hide them.
BUGS = (
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ArithmeticError,
    RecursionError,
    MemoryError,
)


def seeds():
    for name in CASES:
        expected, node = made(name, 40, len(name) % 2)
        yield one_column(expected.type, node, 40)
    rng = np.random.default_rng(0)
    columns = {
        "n": rng.lognormal(3, 1, 600).astype("i4"),
        "d": rng.choice([1.5, 2e9, np.pi], 600),
        "s": [f"http://x.org/{n}" if n % 7 else None for n in rng.integers(0, 10**4, 600)],
        "c": rng.choice(["Oslo", "Lima"], 600),
        "t": pa.array(rng.integers(0, 10**9, 600), pa.timestamp("s", "UTC")),
        "r": [{"a": 1}, None] * 300,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, writer in itertools.product(columns, ["default", "compact"]):
            options = getattr(vortex.io.VortexWriteOptions, writer)()
            options.write(pa.table({name: columns[name]}), f"{folder}/a")
            yield Path(folder, "a").read_bytes()
        older = vortex.io.VortexWriteOptions.default().with_edition("core2025.10.0")
        older.write(pa.table({"s": columns["s"]}), f"{folder}/a")  # as FSST
        yield Path(folder, "a").read_bytes()


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))


def exercise(path):
    """Whether the file gave values. It may also give an `rl.Error`, and nothing else."""
    try:
        dataset = rl.open(path)
        features, _ = guess_features(dataset.schema, None, 0, hashes=True)
        width = sum(int(np.prod(feature.shape)) for feature in features.values())
        if len(dataset) and features and width < MOST_VALUES:
            dataset.take([0, len(dataset) // 2, -1], features)
        if len(dataset) * max(width, 1) < MOST_VALUES:
            if features:
                dataset.read(features)
            for column in dataset.to_arrow().columns:
                column.validate()
    except rl.Error as error:
        is_unnamed = isinstance(error, OSError) and path.name not in str(error)
        if is_unnamed or is_a_bug(error.__cause__, BUGS):
            raise
        return False
    return True


def damaged(data, rng):
    """Mostly in the metadata, which is what is neither padding nor, at the front, values."""
    data = bytearray(data)
    places = [at for at in range(4, len(data)) if any(data[at - 3 : at + 1])]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice(places if rng.random() < 0.3 else places[-700:])
        data[at] = rng.choice([data[at] ^ 1 << rng.randrange(8), 0, 255, rng.randrange(256)])
    return data


if __name__ == "__main__":
    path, rounds, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(sys.argv[3])
    limit_memory()
    outcomes = []
    for seed in seeds():
        for data in seed, *(damaged(seed, rng) for _ in range(rounds)):
            path.write_bytes(data)
            outcomes.append(exercise(path))
    print(sum(outcomes), len(outcomes))
