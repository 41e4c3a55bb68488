"""`rl.open`, and the dataset that it returns."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from rowlane._dataset import cache
from rowlane._dataset.discover import find_files, folder_columns
from rowlane._dataset.narrowing import Step, make_filter, make_sides
from rowlane._dataset.scan import READ_ROWS, Scanner
from rowlane._dataset.selection import Selection
from rowlane._dataset.union import Union
from rowlane._errors import ArgumentError, ArgumentTypeError, DataError, whole_number
from rowlane._features.arrow import Columns
from rowlane._features.chunks import Part
from rowlane._features.fit import detached, fit_sizes, learn, note_fit, refuse_second_fit
from rowlane._features.fitted import Features, describe
from rowlane._features.kinds.base import Feature
from rowlane._features.output import Batch, output_device
from rowlane._features.resolve import resolve
from rowlane._formats import FileReader, open_file
from rowlane._formats.memory import open_memory
from rowlane._lazy import cached_property
from rowlane._queue import Steps, run_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._stores.rows import PackedRows
from rowlane._system.files import local_path
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import row_indices
from rowlane._writing.plan import PackInput
from rowlane._writing.writer import write_pack
from rowlane.trace._spans import stage


def open(source: Any, *, filesystem: Any = None) -> Dataset:
    """Opens a table, and reads only its schema.

    `source` is a path, glob, folder, URL or list of them, for Parquet, Vortex or Arrow IPC files;
    any Arrow table or stream; a Hugging Face Dataset; or a dict of arrays or tensors.
    `filesystem` is one of pyarrow's or fsspec's.
    """
    if isinstance(source, str | bytes | os.PathLike):
        source = [source]
    if not isinstance(source, list | tuple | set | Iterator) or hasattr(
        source, "__arrow_c_stream__"
    ):
        if filesystem is not None:
            raise ArgumentError("filesystem applies to paths, not to data in memory")
        with stage("open"):
            return Dataset(Union([open_memory(source)], [{}]))
    try:
        locations = [os.fsdecode(location) for location in source]
    except TypeError as error:
        raise ArgumentTypeError(f"a list for rl.open must hold paths: {error}") from None
    files = find_files(locations, filesystem)
    readers: dict[int, FileReader] = {}

    def open_one(number: int) -> Steps:
        with stage("open", lambda: {"file": files[number].name}):
            readers[number] = open_file(files[number])
        yield 1

    run_parts(open_one, range(len(files)), label="Opening files", total=len(files))
    return Dataset(Union([readers[number] for number in range(len(files))], folder_columns(files)))


class Dataset:
    """Rows in a fixed order. Filters and splits are evaluated once, when first needed."""

    def __init__(
        self, union: Union, parent: Dataset | None = None, step: Step | None = None
    ) -> None:
        self._union, self._parent = union, parent
        self._steps: tuple[Step, ...] = (
            (*parent._steps, step) if parent is not None and step else ()
        )
        self._names: Columns = Columns(union.schema) if parent is None else parent._names
        self._last_features: tuple[list[Any], dict[str, Feature]] = [], {}

    @cached_property
    def _selection(self) -> Selection:
        return self._select(ALONE)

    def _select(self, ranks: Ranks) -> Selection:
        """The ranks evaluate the steps together, unless all of them have done so."""
        if not all(ranks.gather("_selection" in vars(self))):
            if self._parent is None:
                self._selection = Selection(self._union)
            else:
                self._selection = self._parent._select(ranks).narrowed(self._steps[-1], ranks)
        return self._selection

    @property
    def schema(self) -> pa.Schema:
        return self._union.schema

    def __len__(self) -> int:
        return self._selection.rows

    def __repr__(self) -> str:
        known = self._parent is None or "_selection" in vars(self)
        rows = f"{len(self):,}" if known else "some"
        return f"<rowlane dataset: {rows} rows, {len(self.schema)} columns>"

    def filter(self, expression: Any) -> Dataset:
        """The rows for which a pyarrow expression, such as `pc.field("day") < 23`, is true."""
        return Dataset(self._union, self, make_filter(expression, self.schema, self._names))

    def split(
        self, fractions: Iterable[float], *, by: str | None = None, seed: int = 0
    ) -> tuple[Dataset, ...]:
        """Disjoint datasets of about these fractions. Rows with an equal `by` stay together."""
        sides = make_sides(fractions, by, seed, self._names, self._steps)
        return tuple(Dataset(self._union, self, side) for side in sides)

    def read(
        self, features: Any, *, out: Mapping[str, Any] | None = None, device: Any = None
    ) -> Batch:
        """Every row, as a dict of arrays, or of tensors on `device`. `out` is filled in place."""
        return self._scanner(features, device).read(self._selection, out)

    def scan(
        self, features: Any, *, batch_rows: int = 65536, device: Any = None
    ) -> Iterator[Batch]:
        """Every row in order, in batches of `batch_rows`, in bounded memory."""
        batch_rows = whole_number("batch_rows", batch_rows, 1)
        return self._scanner(features, device).scan(self._selection, batch_rows)

    def take(self, indices: Any, features: Any, *, device: Any = None) -> Batch:
        """The rows at `indices`. To do this often, `pack` first."""
        # A few values of each chunk are less to send than the chunks.
        scanner = self._scanner(features, device, on_host=True)
        return scanner.take(self._selection, row_indices(indices, len(self)))

    def _scanner(self, features: Any, device: Any, *, on_host: bool = False) -> Scanner:
        resolved = self._resolved(features)
        for name, feature in resolved.items():
            if any(leaf.learner() is not None for leaf in feature.leaves):
                raise DataError(
                    f"feature {name!r} has a vocabulary that is not fitted. "
                    "Pass dataset.fit(features), or the features of a pack."
                )
        device = output_device(resolved, device)
        if on_host or not runs_triton(device):
            return Scanner(resolved, self._names, device)
        from rowlane._dataset.scan_device import DeviceScanner

        return DeviceScanner(resolved, self._names, device)

    def _resolved(self, features: Any) -> dict[str, Feature]:
        """Remembers the last answer, since resolving can take longer than a `take`."""
        if not isinstance(features, Mapping):
            return resolve(features, self._names)
        given, (known, resolved) = [*features, *features.values()], self._last_features
        if not given or len(given) != len(known) or any(map(operator.is_not, given, known)):
            resolved = resolve(features, self._names)
            self._last_features = given, resolved
        return resolved

    def to_arrow(self, columns: Iterable[str] | None = None) -> pa.Table:
        """Columns of any type, as they are stored."""
        if isinstance(columns, str) or not isinstance(columns, Iterable | None):
            raise ArgumentTypeError(f"columns must be a list of names, not {columns!r}")
        names = self.schema.names if columns is None else list(columns)
        stored = list(dict.fromkeys(self._names.path(name)[0] for name in names))
        schema = pa.schema(
            [
                self.schema.field(name)
                if name in stored
                else pa.field(name, self._names.type(name))
                for name in names
            ],
            self.schema.metadata,
        )
        batches = {}

        def collect(part: Part) -> Steps:
            for chunk in part.read(stored, batch_rows=READ_ROWS):
                arrays = [self._names.select(chunk.batch, name) for name in names]
                batches[chunk.positions[0]] = (
                    pa.record_batch(arrays, schema=schema) if names else chunk.batch
                )
                yield len(chunk.positions)

        run_parts(collect, self._selection.parts(encoded=False), label="Reading", total=len(self))
        return pa.Table.from_batches([batches[start] for start in sorted(batches)], schema)

    def fit(self, features: Any) -> Features:
        """Learns vocabularies and sizes, and freezes columns and types. Fitted features stay."""
        resolved, parts = resolve(features, self._names), self._selection.parts()
        fitted = fit_sizes(learn(resolved, parts, self._names), parts, self._names)
        note_fit(resolved, fitted)
        return Features({name: detached(feature) for name, feature in fitted.items()})

    def pack(self, features: Any, *, path: str | os.PathLike[str] | None = None) -> PackedRows:
        """Fits the features and packs the rows, in the cache or at `path`. A pack is reused."""
        target = None if path is None else local_path(path, "Dataset.pack")
        resolved = resolve(features, self._names)
        key = self._key(resolved)

        def write(descriptor: int) -> None:
            write_pack(descriptor, *self._prepared(resolved, ALONE), key)

        with stage("pack", lambda: {"features": list(resolved)}):
            rows = cache.find_or_write(key, target, write)
        refuse_second_fit(resolved, rows.features)  # it may come from the cache
        note_fit(resolved, rows.features)
        return rows

    def _key(self, resolved: Mapping[str, Feature]) -> str | None:
        files, steps = self._union.identity(), [step.key for step in self._steps]
        return None if files is None else cache.key_of(files, steps, describe(resolved))

    def _prepared(
        self, resolved: Mapping[str, Feature], ranks: Ranks
    ) -> tuple[dict[str, Feature], PackInput]:
        """What a writer takes."""
        parts = self._select(ranks).parts()
        fitted = learn(resolved, parts, self._names, ranks)
        refuse_second_fit(resolved, fitted)
        return fitted, PackInput(parts, self._names, self._union.bounds, ranks)
