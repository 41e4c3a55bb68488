"""One reader for each source format. Nothing above this package knows which one it holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePosixPath

from rowlane._errors import FormatError
from rowlane._formats import ipc, pandas_index
from rowlane._formats.arrays import open_arrays
from rowlane._formats.reader import FileReader, Reader
from rowlane._formats.source_file import SourceFile
from rowlane._formats.text.options import Format
from rowlane._formats.text.reader import TextReader, open_text, with_shared_types

__all__ = ["FileReader", "Format", "Reader", "SourceFile", "open_file", "together"]

_SNIFFED_BYTES = 1 << 10  # the whole header of most files of arrays
_COMPRESSED = {".gz", ".bz2", ".xz", ".zst", ".zip"}


def open_file(file: SourceFile, format: Format | None = None) -> Reader:
    """The reader for a file, chosen by its first bytes. Only text is known by its name."""
    try:
        reader = _open_by_content(file, head := file.first_bytes(_SNIFFED_BYTES))
    except BaseException:
        with file.reading():  # only now, since entering it takes as long as opening a shard
            raise
    if (reader := reader or open_text(file, format)) is not None:
        return reader
    raise FormatError(
        f"{file.name!r} is not Parquet, Vortex, Arrow IPC, .npy, .npz or .safetensors, nor named "
        "as CSV, TSV or JSON Lines. " + _advice(file, head)
    )


def _open_by_content(file: SourceFile, head: bytes) -> Reader | None:
    if head.startswith(b"PAR1"):
        from rowlane._formats.parquet import ParquetReader

        return pandas_index.with_index(ParquetReader(file))
    if head.startswith(b"VTXF"):
        from rowlane._formats.vortex import VortexReader

        return VortexReader(file)
    if head.startswith(b"FEA1\0\0\0\0"):
        from rowlane._formats.feather import FeatherReader

        return FeatherReader(file)
    if head.startswith(b"ARROW1") or ipc.is_stream(head, file.size):
        return pandas_index.with_index(ipc.IpcReader(file, seekable=head.startswith(b"ARROW1")))
    return open_arrays(file, head)


def together(readers: Sequence[Reader]) -> list[Reader]:
    """The readers of one table, in their order, once they have settled what they must share."""
    texts = [reader for reader in readers if isinstance(reader, TextReader)]
    if not texts:
        return pandas_index.together(readers)
    for other in readers:
        if not isinstance(other, TextReader):
            suffixes = dict.fromkeys(PurePosixPath(one.name).suffix for one in (other, texts[0]))
            globs = [f"'*{suffix}'" for suffix in suffixes if suffix] or ["'*.csv'"]
            raise FormatError(
                f"{texts[0].name!r} is {texts[0].format}, but {other.name!r} is {other.format}, "
                "and one may be a copy of the other. Choose the files with a glob such as "
                f"{' or '.join(globs)}."
            )
    return [*with_shared_types(texts)]


def _advice(file: SourceFile, head: bytes) -> str:
    suffixes = set(PurePosixPath(file.path.lower()).suffixes)
    if not head:
        return "It has no bytes, so its writer may have failed."
    if suffixes & {".pt", ".pth", ".pkl"}:
        return "Nothing is unpickled: load it yourself, and open its tensors as a dict."
    if head.startswith(b"version https://git-lfs"):
        return "It only points to a file in Git LFS: fetch that with `git lfs pull`."
    if suffixes & {".npy", ".bin", ".dat"} and not suffixes & _COMPRESSED:
        return (
            "If it holds bare numbers, as np.memmap and tofile write them, open "
            '{"x": np.memmap(path, dtype, "r").reshape(-1, width)}. If it is CSV, pass '
            "format=rl.csv()."
        )
    if ".h5ad" in suffixes:
        return "Stream it through anndata, as rowlane's manual shows under 'Sparse matrices'."
    if head.startswith(b"PARE"):
        return "It is encrypted Parquet: read it with pyarrow, and pass the table to rl.open."
    if suffixes & _COMPRESSED:
        return "Decompress it first or, if it holds CSV, pass format=rl.csv()."
    return (
        "If it is CSV, pass format=rl.csv(). If it merely lies among your data, choose the files "
        "with a glob such as '*.parquet'."
    )
