"""`rl.open`, and the dataset that it returns."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from rowlane._dataset import cache, in_place
from rowlane._dataset.expressions import Clause
from rowlane._dataset.files import Files
from rowlane._dataset.mapped import MappedReader
from rowlane._dataset.narrowing import Step, make_filter, make_sides, partition_filters
from rowlane._dataset.opening import Source, members_of
from rowlane._dataset.projection import Projection
from rowlane._dataset.scan import READ_ROWS, Scanner
from rowlane._dataset.selection import Selection
from rowlane._dataset.union import Union
from rowlane._errors import ArgumentError, ArgumentTypeError, whole_number
from rowlane._features.chunks import Part, row_count
from rowlane._features.columns import Columns
from rowlane._features.fit import (
    detached,
    fit_sizes,
    learn,
    learn_to_pack,
    note_fit,
    refuse_second_fit,
    refuse_unfitted,
)
from rowlane._features.fitted import Features, definitions_json
from rowlane._features.kinds.base import Feature
from rowlane._features.kinds.sparse import as_packed
from rowlane._features.output import Batch, Outputs
from rowlane._features.resolve import FeatureSpecs, resolve, source_columns
from rowlane._features.strings import as_stored
from rowlane._features.summary import warn_of_unknowns
from rowlane._formats import Format
from rowlane._lazy import cached_property
from rowlane._queue import Steps, run_parts
from rowlane._queue.ranks import ALONE, Ranks
from rowlane._sources.member import Member
from rowlane._sources.places import FileSystem
from rowlane._stores.rows import Rows
from rowlane._system.files import local_path
from rowlane._torch.gpu import runs_triton
from rowlane._torch.tensors import resolve_device, row_indices
from rowlane._types import Device, Indices, PathName
from rowlane._writing.plan import PackInput
from rowlane._writing.writer import write_pack
from rowlane.trace._spans import stage

if TYPE_CHECKING:
    import pyarrow.compute as pc


def open(
    source: Source, *, filesystem: FileSystem | None = None, format: Format | None = None
) -> Dataset:
    """Opens a table, and reads only its schema. Of a partitioned one, it only lists the files.

    Args:
        source: A path, glob, folder or URL, or a list of them, which keeps its order. They may be
            Parquet, Vortex, Arrow IPC, CSV, TSV, JSON Lines, .npy, .npz or .safetensors files,
            Delta tables or saved Hugging Face datasets. Or any Arrow table or stream, such as a
            DataFrame; a LazyFrame; a dataset of pyarrow, deltalake or Hugging Face; an iterable of
            batches; or a dict of arrays, tensors, sparse matrices or lists.
        filesystem: One of pyarrow's or fsspec's, in which the paths lie.
        format: `rl.csv(...)`, for text files of any name.

    Example:
        >>> rl.open({"user": [7, 8, 7], "clicked": [True, False, False]})
        <rowlane dataset: 3 rows, 2 columns>
    """
    if not isinstance(format, Format | None):
        raise ArgumentTypeError(f"format must come from rl.csv, not be {format!r}")
    dataset = Dataset(files := Files(members_of(source, filesystem, format), format))
    if not files.partition_columns:
        _ = dataset._union  # no filter could spare a file, so damage may as well show now
    return dataset


class Dataset:
    """Rows in a fixed order, from `rl.open`. Filters and splits run once, when first needed.

    Example:
        >>> dataset = rl.open({"user": [7, 8, 7, 9], "price": [1.5, 2.0, 0.5, 4.0]})
        >>> len(dataset)
        4
    """

    def __init__(
        self, files: Files, parent: Dataset | None = None, step: Step | None = None
    ) -> None:
        self._files, self._parent = files, parent
        self._steps: tuple[Step, ...] = (
            (*parent._steps, step) if parent is not None and step else ()
        )
        self._last_features: tuple[list[object], dict[str, Feature]] = [], {}
        self._selections: dict[Union, Selection] = {}
        if parent is not None and step is not None and "_union" in vars(parent):
            step.columns(parent._union)  # a mistake shows at once, unless that would open files
            if not self._partition_filters:
                self._union = parent._union

    @cached_property
    def _partition_filters(self) -> list[Clause]:
        """Those that can drop files, if the last step is one. Else it has its parent's files."""
        return partition_filters(self._steps, self._files.partition_columns)

    @cached_property
    def _union(self) -> Union:
        if self._partition_filters:
            union, unchecked = self._files.narrowed(self._partition_filters), self._steps
        else:
            union = self._files.whole() if self._parent is None else self._parent._union
            unchecked = self._steps[-1:]
        for step in unchecked:
            step.columns(union)
        return union

    @property
    def _is_split_by_position(self) -> bool:
        return not all(step.ignores_positions for step in self._steps)

    @property
    def _names(self) -> Columns:
        return self._union.names

    def _parts(self, columns: Sequence[str] = ()) -> list[Part]:
        return self._select(columns).parts()

    def _with_steps(self, columns: Sequence[str]) -> list[str]:
        """These columns, and those that its filters and splits read."""
        return [*columns, *(name for step in self._steps for name in step.columns(self._union))]

    def _select(self, columns: Sequence[str] = (), ranks: Ranks = ALONE) -> Selection:
        """The rows of the table that has these columns, which matter only where lengths differ.

        The ranks evaluate the steps together, unless all of them have done so.
        """
        if self._union.is_uneven:
            columns = self._with_steps(columns)
        table = self._union.holding(columns)
        if not all(ranks.gather(table in self._selections)):
            if self._parent is None or self._partition_filters:
                selection, steps = Selection(table), self._steps
            else:
                selection, steps = self._parent._select(columns, ranks), self._steps[-1:]
            for step in steps:
                selection = selection.narrowed(step, ranks)
            self._selections[table] = selection
        return self._selections[table]

    @property
    def schema(self) -> pa.Schema:
        """The columns of all files and folders, united, but for files that a filter drops unopened.

        Example:
            >>> dataset.schema.names
            ['user', 'price']
        """
        return self._union.schema

    def __len__(self) -> int:
        return self._select().rows

    def __repr__(self) -> str:
        if "_union" not in vars(self):
            return "<rowlane dataset: not opened yet>"
        known = not self._union.is_uneven and (self._parent is None or self._selections)
        rows = f"{len(self):,}" if known else "some"
        return f"<rowlane dataset: {rows} rows, {len(self.schema)} columns>"

    def filter(self, expression: pc.Expression) -> Dataset:
        """The rows for which an expression is true.

        Args:
            expression: One of `pyarrow.compute`'s.

        Example:
            >>> len(dataset.filter(pc.field("price") > 1))
            3
        """
        return Dataset(self._files, self, make_filter(expression))

    def split(
        self, fractions: Iterable[float], *, by: str | None = None, seed: int = 0
    ) -> tuple[Dataset, ...]:
        """Disjoint datasets, which are the same on every run and machine.

        Args:
            fractions: About what share of the rows each gets. They add up to 1.
            by: A column. Rows with an equal value stay together, in this table and in any other.
            seed: Another one gives other sides.

        Example:
            >>> train, test = dataset.split([0.5, 0.5], by="user")
            >>> len(train) + len(test)
            4
        """
        sides = make_sides(fractions, by, seed, self._steps)
        return tuple(Dataset(self._files, self, side) for side in sides)

    def map_batches(
        self,
        function: Callable[[pa.RecordBatch], object],
        *,
        columns: Iterable[str] | None = None,
        cache_key: str | None = None,
    ) -> Dataset:
        """The rows that a function makes of these, in their order. It runs once, on all threads.

        Args:
            function: Takes a `pyarrow.RecordBatch`, and returns a table, DataFrame or dict with any
                columns and any number of rows.
            columns: Those that it gets; by default all. Only what it returns is kept.
            cache_key: With one, packs of the result are cached, and finding one calls nothing.
                Change it whenever the function changes.

        Example:
            >>> doubled = dataset.map_batches(lambda rows: {"twice": pc.multiply(rows["user"], 2)})
            >>> doubled.read(["twice"])
            {'twice': array([14, 16, 14, 18])}
        """
        if not callable(function):
            raise ArgumentTypeError(f"map_batches takes a function, not {function!r}")
        if not isinstance(cache_key, str | None):
            raise ArgumentTypeError(f"cache_key must be a string, not {cache_key!r}")
        inputs = Projection(self, columns)
        if "_union" in vars(self):
            inputs.schema()
        reader = functools.partial(MappedReader, inputs, function, cache_key)
        return Dataset(Files([Member(MappedReader.name, reader)], None))

    def read(
        self, features: FeatureSpecs, *, out: Outputs | None = None, device: Device | None = None
    ) -> Batch:
        """Every row, as a dict of arrays.

        Args:
            features: A dict of features, or a list of column names. Nothing is fitted here.
            out: Arrays or tensors for some of the features, which are filled in place.
            device: Gives tensors there, in place of NumPy arrays.

        Example:
            >>> dataset.read(["user"])
            {'user': array([7, 8, 7, 9])}
        """
        scanner = self._scanner(features, device)
        return scanner.read(self._select(scanner.columns), out)

    def scan(
        self, features: FeatureSpecs, *, batch_rows: int = 65536, device: Device | None = None
    ) -> Iterator[Batch]:
        """Every row in order, in batches and in bounded memory.

        Args:
            features: As for `read`.
            batch_rows: The rows of each batch but the last.
            device: Gives tensors there, in place of NumPy arrays.

        Example:
            >>> [batch["user"].tolist() for batch in dataset.scan(["user"], batch_rows=3)]
            [[7, 8, 7], [9]]
        """
        batch_rows = whole_number("batch_rows", batch_rows, 1)
        scanner = self._scanner(features, device)
        return scanner.scan(self._select(scanner.columns), batch_rows)

    def take(
        self, indices: Indices, features: FeatureSpecs, *, device: Device | None = None
    ) -> Batch:
        """Some rows. To do this often, `pack` first.

        Args:
            indices: In any order, with any repeats. Negative ones count from the end.
            features: As for `read`.
            device: Gives tensors there, in place of NumPy arrays.

        Example:
            >>> dataset.take([-1, 0], ["user"])
            {'user': array([9, 7])}
        """
        # A few values of each chunk are less to send than the chunks.
        scanner = self._scanner(features, device, on_host=True)
        selection = self._select(scanner.columns)
        return scanner.take(selection, row_indices(indices, selection.rows))

    def _scanner(
        self, features: FeatureSpecs, device: Device | None, *, on_host: bool = False
    ) -> Scanner:
        resolved = self._resolved(features)
        target = resolve_device(device)
        if on_host or not runs_triton(target):
            return Scanner(resolved, self._names, target)
        from rowlane._dataset.scan_device import DeviceScanner

        return DeviceScanner(resolved, self._names, target)

    def _resolved(self, features: FeatureSpecs) -> dict[str, Feature]:
        """Remembers the last answer, since resolving can take longer than a `take`."""
        given = [*features, *features.values()] if isinstance(features, Mapping) else []
        known, resolved = self._last_features
        if not given or len(given) != len(known) or any(map(operator.is_not, given, known)):
            resolved = resolve(features, self._names)
            refuse_unfitted(resolved)
            refuse_second_fit(resolved, resolved)
            self._last_features = given, resolved
        return resolved

    def to_arrow(self, columns: Iterable[str] | None = None) -> pa.Table:
        """Columns of any type, as they are stored.

        Args:
            columns: Their names; by default all.

        Example:
            >>> dataset.to_arrow(["price"]).to_pydict()
            {'price': [1.5, 2.0, 0.5, 4.0]}
        """
        projection, batches = Projection(self, columns), {}
        schema = projection.schema()

        def collect(part: Part) -> Steps:
            for start, batch in projection.batches(part, READ_ROWS):
                batches[start] = batch
                yield len(batch)

        run_parts(collect, parts := projection.parts(), label="Reading", total=row_count(parts))
        return pa.Table.from_batches([batches[start] for start in sorted(batches)], schema)

    def fit(self, features: FeatureSpecs) -> Features:
        """Learns vocabularies, statistics and sizes, and freezes columns and types.

        Args:
            features: A dict of features, or a list of column names. Fitted ones stay as they are.

        Example:
            >>> dataset.fit({"user": rl.vocab("user")})["user"].values.to_pylist()
            [7, 8, 9]
        """
        resolved = resolve(features, self._names)
        parts = self._parts(source_columns(resolved.values(), self._names))
        fitted = fit_sizes(learn(resolved, parts, self._names), parts, self._names)
        note_fit(resolved, fitted)
        return Features({name: detached(feature) for name, feature in fitted.items()})

    def pack(self, features: FeatureSpecs, *, path: PathName | None = None) -> Rows:
        """Fits the features and packs the rows for a Loader, unless that pack exists already.

        It warns if a vocabulary that was fitted before does not know most of a column.

        Args:
            features: As for `fit`. To pack further data alike, pass the first pack's `features`.
            path: Where the pack goes; by default into the cache.

        Example:
            >>> rows = dataset.pack({"user": rl.vocab("user")})
            >>> rl.open({"user": [9, 5]}).pack(rows.features).take([0, 1])
            {'user': array([4, 1])}
        """
        target = None if path is None else local_path(path, "Dataset.pack")
        resolved = resolve(features, self._names)
        key = self._key(resolved)

        def write(descriptor: int) -> Features:
            return write_pack(
                descriptor, *self._prepared(resolved, ALONE, cache.spill_folder(key, target)), key
            )

        with stage("pack", lambda: {"features": list(resolved)}):
            rows = cache.find_or_write(key, target, write)
        refuse_second_fit(resolved, rows.features)  # it may come from the cache
        note_fit(resolved, rows.features)
        warn_of_unknowns(resolved, rows)
        rows._store.is_split_by_position = self._is_split_by_position
        return rows

    def in_place(self, names: FeatureSpecs) -> Rows:
        """Rows for a Loader, straight from files of arrays. Nothing is packed or copied.

        It takes local, uncompressed arrays that are stored row by row, with no filter or split
        before it. A file that changes while the rows are in use is an error.

        Args:
            names: Columns of numbers, or a dict that gives them other names. Their features have no
                `size`, since no row is read for it.

        Example:
            >>> np.save("acts.npy", np.array([[1, 2], [3, 4]], "float16"))
            >>> rl.open("acts.npy").in_place(["values"]).take([1])
            {'values': array([[3., 4.]], dtype=float16)}
        """
        if self._steps:
            raise ArgumentError(
                "in_place takes whole files, and these rows are filtered or split. Use "
                "dataset.pack(names), or call subset or split on the rows of all files."
            )
        with stage("in place"):
            return Rows(in_place.store_of(self._union, names))

    def _key(self, resolved: Mapping[str, Feature]) -> str | None:
        return self._key_for(definitions_json(resolved))

    def _key_for(self, use: object) -> str | None:
        files, steps = self._union.identity(), [step.key for step in self._steps]
        is_sure = files is not None and all(step.is_repeatable for step in self._steps)
        return cache.key_of(files, steps, use) if is_sure else None

    def _prepared(
        self, resolved: Mapping[str, Feature], ranks: Ranks, spill_folder: Path | None = None
    ) -> tuple[dict[str, Feature], PackInput]:
        """What a writer takes."""
        parts = self._select(source_columns(resolved.values(), self._names), ranks).parts()
        fitted, parts = learn_to_pack(resolved, parts, self._names, ranks)
        refuse_second_fit(resolved, fitted)
        stored = as_packed(as_stored(fitted), parts, self._names)
        return stored, PackInput(parts, self._names, ranks, spill_folder)
