"""NumPy's .npz: a zip archive of .npy files, which may be compressed."""

from __future__ import annotations

import struct
import zipfile
from typing import IO, cast

from rowlane._errors import FormatError
from rowlane._formats.arrays import npy
from rowlane._formats.arrays.stored import StoredArray, check_size
from rowlane._formats.ranges import RangedFile, Ranges
from rowlane._formats.source_file import SourceFile

FORMAT = "NumPy"
_SUFFIX = ".npy"
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends in the sizes of the name and extras that follow
_SPARSE_MEMBERS = {"format", "shape", "data"}


def arrays_in(file: SourceFile, head: bytes) -> dict[str, StoredArray] | None:
    if not head.startswith(b"PK\3\4"):
        return None
    with file.ranges() as ranges, archive_in(ranges) as archive:
        # Of two with one name the later counts, as it does for np.load.
        members = {one.filename: one for one in archive.infolist() if _is_array(one.filename)}
        arrays = {
            name.removesuffix(_SUFFIX): _described(archive, ranges, member)
            for name, member in members.items()
        }
    if any(one.member is None and one.offset + one.nbytes > file.size for one in arrays.values()):
        raise ValueError("it ends before its data does")
    if arrays.keys() >= _SPARSE_MEMBERS and arrays["format"].shape == ():
        raise FormatError(
            f"{file.name!r} holds the parts of a sparse matrix, which are no columns. Open the "
            'matrix itself: rl.open({"x": scipy.sparse.load_npz(path)}).'
        )
    return arrays or None


def archive_in(ranges: Ranges) -> zipfile.ZipFile:
    return zipfile.ZipFile(cast(IO[bytes], RangedFile(ranges)))


def _is_array(name: str) -> bool:
    return name.endswith(_SUFFIX) and not name.startswith("__MACOSX/")


def _described(archive: zipfile.ZipFile, ranges: Ranges, one: zipfile.ZipInfo) -> StoredArray:
    def first_bytes(count: int) -> bytes:
        member.seek(0)
        return member.read(count)

    with archive.open(one) as member:
        array = npy.described(first_bytes)
    if array.dtype.hasobject:
        return array._replace(member=one.filename)
    check_size(repr(one.filename), one.file_size, array.offset + array.nbytes)
    if one.compress_type != zipfile.ZIP_STORED:
        return array._replace(member=one.filename)
    sizes = _LOCAL_HEADER.unpack(ranges.read_at(one.header_offset, _LOCAL_HEADER.size))
    return array._replace(offset=one.header_offset + _LOCAL_HEADER.size + sum(sizes) + array.offset)
