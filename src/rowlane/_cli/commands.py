"""The commands and their flags."""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated, Any, cast

import typer
import typer.core

import rowlane as rl
from rowlane._bench import clicks, shuffle
from rowlane._bench.scan import timed_scan
from rowlane._cli import describe
from rowlane._cli.display import say, table
from rowlane._cli.text_flags import with_text_flags
from rowlane._dataset import cache
from rowlane._dataset.dataset import Dataset
from rowlane._errors import ArgumentError, DataError
from rowlane._features.guess import as_matrices, guess_features
from rowlane._features.kinds.base import Feature
from rowlane._features.resolve import FeatureSpecs
from rowlane._features.saved import holds_features
from rowlane._formats import Format, remembered
from rowlane._formats.text.source import NoHeaderError
from rowlane._records.container import is_pack
from rowlane._secrets import redacted
from rowlane._stores.rows import PackedRows, open_pack
from rowlane._system.cache_folder import cache_folder


class _Commands(typer.core.TyperGroup):
    def invoke(self, context: Any) -> object:  # its type is in Click or in Typer, by version
        try:
            return super().invoke(context)
        except Exception as error:
            if hasattr(error, "message"):  # a usage error, which quotes the arguments
                error.message = redacted(error.message)
            raise


_PLAIN: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None, "cls": _Commands}
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, **_PLAIN)
cache_app = typer.Typer(help="Show or empty the folder of packed rows.", **_PLAIN)
app.add_typer(cache_app, name="cache")

Sources = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="Paths, globs, folders or URLs.")
]
ColumnNames = Annotated[
    str | None, typer.Option("--columns", metavar="A,B", help="Only these columns.")
]
TracePath = Annotated[Path | None, typer.Option("--trace", help="Write a Perfetto trace here.")]


@app.callback()
def _root() -> None:
    """Exactly shuffled batches from Parquet, Vortex, CSV, JSON Lines and array files."""


@app.command()
@with_text_flags
def inspect(sources: Sources, format: Format | None = None) -> None:
    """Describe a table, a pack or saved features.

    For a table, its schema, rows and size; for Vortex, also each column's encodings and what
    decodes them. For a pack, the bits and codec of each field, and each feature's nulls, unknown
    values, range and size.
    """
    if len(sources) == 1 and is_pack(Path(sources[0])):
        describe.pack(open_pack(sources[0]))
    elif len(sources) == 1 and holds_features(Path(sources[0])):
        describe.features(rl.Features.load(sources[0]))
    else:
        describe.dataset(rl.open(sources, format=format))


@app.command()
@with_text_flags
def scan(
    context: typer.Context,
    sources: Sources,
    columns: ColumnNames = None,
    device: Annotated[
        str | None, typer.Option(help="Deliver tensors there, such as cpu or cuda.")
    ] = None,
    batch_rows: Annotated[int, typer.Option(min=1, help="Rows in a batch.")] = 65536,
    trace: TracePath = None,
    format: Format | None = None,
) -> None:
    """Read every row, and show the time by stage.

    Numbers become one matrix for each type, and strings are hashed.
    """
    _trace_until_done(context, trace)
    dataset = rl.open(sources, format=format)
    features = as_matrices(_guess(dataset, columns, fill=0, hashes=True), keep_lists=True)
    describe.scan(timed_scan(dataset, features, batch_rows, device))


@app.command()
@with_text_flags
def pack(
    context: typer.Context,
    sources: Sources,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Where to write; else in the cache.")
    ] = None,
    columns: ColumnNames = None,
    fill: Annotated[int | None, typer.Option(help="What a null integer becomes.")] = None,
    features: Annotated[
        Path | None, typer.Option(help="Features from Features.save, in place of --columns.")
    ] = None,
    trace: TracePath = None,
    format: Format | None = None,
) -> None:
    """Pack a table for the Loader.

    Without --features, numbers keep their type and strings get a vocabulary.
    """
    _trace_until_done(context, trace)
    if features and (columns or fill is not None):
        raise ArgumentError(
            "saved features name their own columns and fills: leave those flags out"
        )
    dataset = rl.open(sources, format=format)
    chosen = rl.Features.load(features) if features else _guess(dataset, columns, fill)
    rows = cast(PackedRows, dataset.pack(chosen, path=output))
    say(f"{rows._pack.container.path}: {describe.rows_and_bytes(len(rows), rows.nbytes)}")


@app.command()
def verify(packs: Annotated[list[Path], typer.Argument(metavar="PACK...")]) -> None:
    """Check every byte of packs against their checksums."""
    for path in packs:
        rows = open_pack(path)
        rows._pack.container.verify()
        say(f"{path}: intact, {describe.rows_and_bytes(len(rows), rows.nbytes)}")


@app.command()
@with_text_flags
def bench(
    source: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="Without one, a generated click log.")
    ] = None,
    columns: ColumnNames = None,
    rows: Annotated[int, typer.Option(min=1, help="About the most rows to use.")] = 2_000_000,
    batch_size: Annotated[int, typer.Option(min=1, help="Rows in a batch.")] = 4096,
    format: Format | None = None,
) -> None:
    """Time the first shuffled epoch and later ones, beside NumPy's from RAM."""
    with tempfile.TemporaryDirectory() as folder:
        path = source or clicks.write(Path(folder, "clicks.parquet"), rows)

        try:
            whole = rl.open(path, format=format)
        except NoHeaderError:  # a row more or less changes no timing
            say("The first line looks like a row, so the columns are numbered.")
            format = dataclasses.replace(format or Format(), names=())
            whole = rl.open(path, format=format)

        features: FeatureSpecs = clicks.FEATURES
        if source or columns:
            features = as_matrices(_guess(whole, columns, fill=0), keep_lists=False)
        share = shuffle.share_to_time(whole, features, rows)

        def opened() -> rl.Dataset:
            dataset = rl.open(path, format=format)
            return dataset if share == 1 else dataset.split([share, 1 - share])[0]

        results = shuffle.compare_with_numpy(opened, features, Path(folder), batch_size)
        count = shuffle.row_count(opened(), features)
        say(f"{count:,} shuffled rows in batches of {batch_size:,}, checked bit for bit.")
    for title, own in zip(
        ("From the file to one epoch's end", "Later epochs"), results, strict=True
    ):
        say()
        table(
            [title, "rows a second", "bytes a row", "rowlane's speed"],
            (
                [
                    one.name,
                    f"{one.rows_a_second:,.0f}",
                    f"{one.bytes_a_row:,.1f}",
                    f"{one.speedup:.1f}x",
                ]
                for one in own
            ),
        )


@cache_app.command("list")
def list_cache() -> None:
    """List the cached packs and schemas, and the limit that ROWLANE_CACHE_SIZE sets."""
    say(cache_folder())
    describe.cached(cache.cached_packs(), remembered.files(), cache.size_limit)


@cache_app.command("clear")
def clear_cache() -> None:
    """Delete the cached packs and schemas. Running jobs keep the packs that they have open."""
    count = describe.packs_and_schemas(len(cache.cached_packs()), len(remembered.files()))
    cache.clear_cache()
    say(f"Deleted {count} from {cache_folder()}")


def _trace_until_done(context: typer.Context, path: Path | None) -> None:
    if path is not None:
        context.with_resource(rl.trace.record(path))


def _guess(
    dataset: Dataset, columns: str | None, fill: int | None, *, hashes: bool = False
) -> dict[str, Feature]:
    names = None
    if columns is not None:
        is_one_name = columns in dataset.schema.names
        names = [columns] if is_one_name else [name.strip() for name in columns.split(",")]
        for name in names:
            dataset._names.path(name)  # which raises if it is unavailable
    unavailable = dataset._union.unavailable
    features, skipped = guess_features(dataset.schema, names, fill, hashes=hashes)
    if unavailable and not features:
        raise DataError(next(iter(unavailable.values())))
    for name in () if names else unavailable:
        features.pop(name, None)
        say(f"Leaving out {name}: {unavailable[name]}")
    if skipped := [name for name in skipped if name not in unavailable]:
        say(f"Leaving out {', '.join(skipped)}: no feature supports the type.")
    for name, remark in dataset._names.remarks.items():
        if name in features:
            say(remark)
    return features
