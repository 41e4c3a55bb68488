"""A synthetic click log in the shape of Criteo's: a label, 13 counts and 26 ids."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rowlane._features.kinds.stack import stack

ZIPF_EXPONENT = 1.1
FEATURES = {
    "dense": stack("i*", dtype="float32", fill=0),
    "ids": stack("c*", dtype="int64"),
    "label": "label",
}


def clicks(rows: int, seed: int = 0) -> pa.Table:
    rng = np.random.default_rng(seed)
    columns = {"label": pa.array((rng.random(rows) < 0.03).astype("int8"))}
    for number in range(13):
        columns[f"i{number}"] = _counts(rng, number, rows)
    for number, distinct in enumerate(np.geomspace(4, 4e7, 26).astype("int64")):
        columns[f"c{number}"] = _ids(rng, number, int(distinct), rows)
    return pa.table(columns)


def write(path: Path, rows: int) -> Path:
    pq.write_table(clicks(rows), path)
    return path


def _counts(rng: np.random.Generator, number: int, rows: int) -> pa.Array:
    """Skewed counts and prices; every third column is a fifth null."""
    values = rng.lognormal(1 + 0.4 * number, 1.5, rows)
    nulls = rng.random(rows) < 0.2 if number % 3 == 0 else None
    if number < 9:
        return pa.array(np.minimum(values, 2**31 - 1).astype("int32"), mask=nulls)
    if number < 12:
        return pa.array(values.round(2).astype("float32" if number == 9 else "float64"), mask=nulls)
    return pa.array(np.log1p(values).astype("float32"), mask=nulls)


def _ids(rng: np.random.Generator, number: int, distinct: int, rows: int) -> pa.Array:
    """Zipf ids: ranked, scattered over their range, or hashed to 32 bits."""
    power = 1 - ZIPF_EXPONENT
    ranks = (1 - rng.random(rows) * (1 - (distinct + 1.0) ** power)) ** (1 / power)
    ids = np.minimum(ranks.astype("int64") - 1, distinct - 1)
    if number % 2:
        ids = (ids * 2654435761 + 12345) % (distinct if number % 4 == 1 else 2**32)
    return pa.array(ids)
