"""What `inspect`, `scan` and `cache list` print."""

from __future__ import annotations

import contextlib
import datetime
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from rowlane._bench.scan import ScanReport
from rowlane._cli.display import say, size, table
from rowlane._dataset.dataset import Dataset
from rowlane._errors import DataError, FileError
from rowlane._features import arrow
from rowlane._features.fitted import Features
from rowlane._formats.vortex import VortexReader
from rowlane._formats.vortex.survey import survey
from rowlane._progress import progress
from rowlane._records.layout import RECORDS
from rowlane._stores.pack import PackStore
from rowlane._stores.rows import PackedRows, Rows, open_pack

DESCRIBED_BYTES, DESCRIBED_RUNS = 256 << 20, 64
STAGES = {
    "read": "reading the file",
    "decompress": "decompression",
    "plan": "planning chunks",
    "decode": "decoding",
    "fallback": "decoding in vortex-data",
    "unfused": "decoding outside the fused pass",
    "stage": "staging bytes for the device",
    "copy": "starting copies to the device",
    "convert": "conversion to features",
    "assemble": "writing the batches",
}


def dataset(data: Dataset) -> None:
    readers = [reader for reader in data._union.readers if reader.files]
    formats = " and ".join(sorted({reader.format for reader in readers}))
    files = f"{len(readers):,} {formats} file{'s' * (len(readers) != 1)}"
    total = sum(file.size for reader in readers for file in reader.files)
    if data._union.is_uneven:
        say(f"{files}: arrays of different lengths, {size(total)}")
        lines = (
            [one.name, arrow.type_name(one.type), _rows_of(data, one.name)] for one in data.schema
        )
    else:
        say(f"{files}: {rows_and_bytes(len(data), total)}")
        lines = ([one.name, arrow.type_name(one.type)] for one in data.schema)
    say()
    table(["column", "type", *["rows"] * data._union.is_uneven], lines, text_columns=2)
    if remarks := data._names.remarks | data._union.unavailable:
        say()
        for remark in remarks.values():
            say(remark)
    if vortex := [reader for reader in readers if isinstance(reader, VortexReader)]:
        say()
        headers = ["column", "decoded", "encoding", "sampled chunks"]
        table(headers, list(_encodings(vortex, data.schema.names)), text_columns=3)


def _rows_of(data: Dataset, column: str) -> str:
    try:
        return f"{data._select([column]).rows:,}"
    except DataError:  # it cannot be read, or a file lacks it
        return ""


def _encodings(readers: list[VortexReader], columns: list[str]) -> Iterator[list[object]]:
    with progress("Sampling", len(columns)) as advance:
        for column in columns:
            for number, (found, count) in enumerate(survey(readers, column).most_common()):
                yield ["" if number else column, found.decoder, found.tree, count]
            advance(1)


def pack(rows: PackedRows) -> None:
    store, row_bytes = rows._pack, rows._store.row_bytes
    say(f"Packed rows: {rows_and_bytes(len(rows), rows.nbytes)}")
    say(f"A record has {store.layout[RECORDS].size:,} bytes, and unpacks to {row_bytes:,}.")
    say()
    table(["feature", "column", "type", "codec", "bits", "table"], _fields(store), text_columns=4)
    say()
    described = rows.nbytes if store is rows._store else len(rows) * row_bytes
    if (stride := described // DESCRIBED_BYTES) < 2 or len(rows) < 2 * DESCRIBED_RUNS:
        return features(rows.features, rows)
    starts = np.arange(DESCRIBED_RUNS) * (period := len(rows) // DESCRIBED_RUNS)
    sample = rows.subset(np.add.outer(starts, np.arange(max(period // stride, 1))).reshape(-1))
    say(f"In a sample of {len(sample):,} rows:")
    return features(rows.features, sample)


def features(fitted: Features, rows: Rows | None = None) -> None:
    for line in fitted.describe(rows).splitlines():
        say(line)


def _fields(store: PackStore) -> Iterator[list[object]]:
    for section, record in store.layout.items():
        for group in record.groups:
            sources = [
                ", ".join(leaf.sources) or "(row index)"
                for leaf in store.features[group.feature].leaves
            ]
            if section == RECORDS and group.feature in store.heaps:
                sources = ["(start)", "(length)"]
            for source, field in zip(sources, group.fields, strict=True):
                bits = field.width if group.count == 1 else f"{group.count} x {field.width}"
                yield [
                    group.feature,
                    source,
                    group.dtype,
                    field.codec,
                    bits,
                    len(field.table) or "",
                ]


def scan(report: ScanReport) -> None:
    rows, seconds = report.rows, report.seconds
    say(
        f"{rows:,} rows in {seconds:.3g} s: {rows / seconds:,.0f} rows a second, "
        f"and {size(round(report.bytes / seconds))} of features."
    )
    if total := sum(spent for _, spent in report.stages):
        say()
        lines = (
            [name, STAGES.get(name, ""), f"{spent:.3f}", f"{spent / total:.0%}"]
            for name, spent in report.stages
        )
        table(["stage", "", "thread seconds", "share"], lines, text_columns=2)
        name, spent = report.stages[0]
        say()
        say(f"{STAGES.get(name, name).capitalize()} is {spent / total:.0%} of this scan.")
    if report.unfused:
        say()
        lines = ([column, f"{spent:.3f}"] for column, spent in report.unfused)
        table(["decoded on the host, unfused", "thread seconds"], lines, text_columns=1)


def rows_and_bytes(rows: int, count: int) -> str:
    each = f", {count / rows:,.1f} bytes a row" if rows else ""
    return f"{rows:,} rows, {size(count)}{each}"


def cached(paths: list[Path], schemas: list[Path], limit: Callable[[int], float]) -> None:
    lines, total = [], 0
    for path in paths:
        try:
            status = path.stat()
        except FileNotFoundError:  # another process has cleared the cache
            continue
        try:
            rows = open_pack(path)
            count, features = f"{len(rows):,}", ", ".join(rows.features)
        except FileError:
            count, features = "", "(unreadable)"
        used = datetime.datetime.fromtimestamp(status.st_mtime).strftime("%Y-%m-%d %H:%M")
        shown = features if len(features) <= 40 else f"{features[:37]}..."
        lines.append([path.name, used, shown, count, size(status.st_size)])
        total += status.st_size
    if lines:
        table(["pack", "last used", "features", "rows", "size"], lines, text_columns=3)
    for path in schemas:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    most = limit(total) if lines or schemas else math.inf
    bound = f" of at most {size(int(most))}" if most < math.inf else ""
    say(f"{packs_and_schemas(len(lines), len(schemas))}, {size(total)}{bound}")


def packs_and_schemas(packs: int, schemas: int) -> str:
    more = f" and {schemas:,} remembered schema{'s' * (schemas != 1)}" if schemas else ""
    return f"{packs:,} pack{'s' * (packs != 1)}{more}"
