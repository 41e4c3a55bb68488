"""The same shuffled epoch on other kinds of data."""

import pyarrow as pa

import rowlane as rl
from benchmarks import data
from benchmarks.suites.shuffle import compare

COLUMNS = 16


def run(preset):
    for kind, table in data.column_kinds(preset.rows, COLUMNS).items():
        yield from compare(
            f"tables.{kind}", rl.open(table), {"x": rl.stack("x*")}, [4096], preset.rounds
        )
    flights = data.flights()
    numbers = [field.name for field in flights.schema if pa.types.is_integer(field.type)]
    texts = [field.name for field in flights.schema if pa.types.is_string(field.type)]
    features = {
        "numbers": rl.stack(numbers, dtype="float32"),
        "ids": rl.stack([rl.vocab(name) for name in texts]),
    }
    yield from compare("tables.flights", rl.open(flights), features, [4096], preset.rounds)
