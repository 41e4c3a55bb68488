"""NIXL's two kinds of descriptor list, as columns."""

from __future__ import annotations

import contextlib
import operator
import struct
from typing import ClassVar, NamedTuple, Self

import numpy as np

from rowlane._errors import ArgumentError, ArgumentTypeError, RowIndexError, whole_number
from rowlane._system.memory import Array
from rowlane._transfer.limits import MAX_BLOCKS
from rowlane._transfer.lists.blocks import Blocks
from rowlane._transfer.lists.parse import starts_alone, tuple_rows
from rowlane._types import Tensor
from rowlane.nixl._constants import nixl_mem_t
from rowlane.nixl._exceptions import CastError, nixlMismatchError, nixlNotFoundError

Row = tuple[int | bytes | str, ...]

_SERIALIZED = struct.Struct("<8s?B?xIQ")
_MAGIC = b"rl.list1"


class ListColumns(NamedTuple):
    """Never written to, so lists and transfers share them. A column of one value is broadcast."""

    addresses: Array
    lengths: Array
    devices: Array
    metas: bytes | list[bytes] = b""
    """One for all descriptors, or one each."""

    @staticmethod
    def of(table: Array, *, is_private: bool) -> ListColumns:
        if uniform := starts_alone(table):
            lengths, devices = (np.broadcast_to(one, len(table)) for one in uniform[1:])
            return ListColumns(uniform[0], lengths, devices)
        return ListColumns(*(table if is_private else table.copy()).T)

    def table(self) -> Array:
        return np.column_stack(self[:3])

    def each_meta(self) -> list[bytes]:
        return [self.metas] * len(self.addresses) if isinstance(self.metas, bytes) else self.metas


class _List:
    """While it is being edited it is a list of tuples, which keeps each edit cheap."""

    __slots__ = ("_content", "_tensors", "_type")

    _width: ClassVar[int]

    def __init__(
        self, type: nixl_mem_t, descs: list[Row] | Array | int | None = None, *, init_size: int = 0
    ) -> None:
        if not isinstance(type, nixl_mem_t):
            raise ArgumentTypeError(f"type must be a constant such as DRAM_SEG, not {type!r}")
        if descs is None or isinstance(descs, int):
            descs = np.zeros((whole_number("init_size", descs or init_size, 0), 3), np.int64)
        self._type = type
        self._content: ListColumns | list[Row] = _parse(descs, self._width)
        self._tensors: list[Tensor] = []

    @classmethod
    def _sharing(cls, other: _List) -> Self:
        made = cls(other._type)
        made._content, made._tensors = other._columns()._replace(metas=b""), other._tensors
        return made

    def getType(self) -> nixl_mem_t:
        """Its kind of memory."""
        return self._type

    def descCount(self) -> int:
        """The number of descriptors."""
        return len(self._content if isinstance(self._content, list) else self._content.addresses)

    def isEmpty(self) -> bool:
        """Whether it has none."""
        return self.descCount() == 0

    def addDesc(self, desc: Row) -> None:
        """Appends `desc`."""
        self._rows().append(self._checked(desc))

    append = addDesc

    def remDesc(self, index: int) -> None:
        """Removes the descriptor at `index`."""
        del self._rows()[self._position(index)]

    def clear(self) -> None:
        """Removes all."""
        self._content = []

    def index(self, desc: Row) -> int:
        """The first position of `desc`."""
        row, columns = self._checked(desc), self._columns()
        for position in np.flatnonzero((columns.table() == row[:3]).all(axis=1)).tolist():
            if self[position] == row:
                return position
        raise nixlNotFoundError(f"the list has no descriptor {desc!r}")

    def print(self) -> None:
        """Prints a line for each descriptor."""
        print(self, *map(self.__getitem__, range(self.descCount())), sep="\n")

    def __getitem__(self, index: int) -> Row:
        index, content = self._position(index), self._content
        if isinstance(content, list):
            return content[index]
        meta = content.metas if isinstance(content.metas, bytes) else content.metas[index]
        return (*(column.item(index) % 2**64 for column in content[:3]), meta)[: self._width]

    def __setitem__(self, index: int, desc: Row) -> None:
        self._rows()[self._position(index)] = self._checked(desc)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and serialize(self) == serialize(other)

    def __reduce__(self) -> tuple[object, ...]:
        return deserialize, (serialize(self),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.descCount():,} in {self._type.name}>"

    def _columns(self) -> ListColumns:
        if isinstance(self._content, list):
            self._content = _parse(self._content, self._width)
        return self._content

    def _rows(self) -> list[Row]:
        if isinstance(content := self._content, ListColumns):
            columns = *content.table().view(np.uint64).T.tolist(), content.each_meta()
            self._content = content = list(zip(*columns[: self._width], strict=True))
        return content

    def _position(self, index: int) -> int:
        if not 0 <= (position := whole_number("an index", index, -(2**63))) < self.descCount():
            raise RowIndexError(f"index {index} is out of range for {self.descCount()} descriptors")
        return position

    def _checked(self, desc: object) -> Row:
        if not isinstance(desc, tuple) or len(desc) != self._width:
            raise ArgumentTypeError(f"a descriptor is a tuple of {self._width}, not {desc!r:.80}")
        return *(whole_number("each number", one, 0) for one in desc[:3]), *map(_meta, desc[3:])


class nixlXferDList(_List):
    """Descriptors of (address, length, device), to transfer.

    Args:
        type: A constant such as `DRAM_SEG`.
        descs: A list of tuples, or an N x 3 or N x 5 array.
        init_size: Without `descs`, how many descriptors of zeros it has.

    Example:
        >>> nixl.nixlXferDList(nixl.DRAM_SEG, [(4096, 64, 0)]).descCount()
        1
    """

    __slots__ = ()
    _width = 3


class nixlRegDList(_List):
    """Descriptors of (address, length, device, meta), to register.

    Args:
        type: A constant such as `DRAM_SEG`.
        descs: A list of tuples, or an N x 3 or N x 5 array.
        init_size: Without `descs`, how many descriptors of zeros it has.

    Example:
        >>> nixl.nixlRegDList(nixl.DRAM_SEG, [(4096, 64, 0, "")]).trim()[0]
        (4096, 64, 0)
    """

    __slots__ = ()
    _width = 4

    def trim(self) -> nixlXferDList:
        """The same ranges as a transfer list."""
        return nixlXferDList._sharing(self)


def checked_array(descs: Array) -> Array:
    """The bits of an array, as int64. It is still the caller's own."""
    if descs.ndim != 2 or descs.shape[1] not in (3, 5):
        raise ArgumentError(f"descriptors have the shape N x 3 or N x 5, not {descs.shape}")
    if descs.dtype not in (np.int64, np.uint64):
        raise ArgumentError(f"descriptors are int64 or uint64, not {descs.dtype}")
    return np.ascontiguousarray(descs).view(np.int64)


def _parse(descs: object, width: int) -> ListColumns:
    if isinstance(descs, np.ndarray):
        table = checked_array(descs)
        return ListColumns.of(table if table.shape[1] == 3 else _unrolled(table), is_private=False)
    if not isinstance(descs, list):
        raise ArgumentTypeError(f"descriptors are a list or an array, not {type(descs).__name__}")
    try:
        table, end_alike = tuple_rows(descs, width, 3)
    except (TypeError, ValueError, OverflowError) as error:
        raise CastError(f"descriptors must be tuples of {width}, but {error}") from None
    columns = ListColumns.of(table, is_private=True)
    if width == 3 or not descs:
        return columns
    if end_alike:
        return columns._replace(metas=_meta(descs[0][3]))
    return columns._replace(metas=_metas(list(map(operator.itemgetter(3), descs))))


def _unrolled(runs: Array) -> Array:
    blocks = Blocks(np.ascontiguousarray(runs[:, [0, 1, 3, 4]]))
    if blocks.count > MAX_BLOCKS:
        raise ArgumentError(f"{blocks.count:,} descriptors are over the limit of {MAX_BLOCKS:,}")
    return np.column_stack([*blocks.expanded(), runs[:, 2].repeat(blocks.table[:, 3])])


def _metas(metas: list[object]) -> list[bytes]:
    kinds = set(map(type, metas))
    with contextlib.suppress(UnicodeError):  # these two take no call into Python per descriptor
        if kinds in ({bytes}, {str}):
            return metas if bytes in kinds else list(map(str.encode, metas))  # type: ignore[arg-type, return-value]
    return list(map(_meta, metas))


def _meta(meta: object) -> bytes:
    if not isinstance(meta, str | bytes):
        raise CastError(f"a descriptor's meta must be a string or bytes, not {meta!r:.80}")
    return meta if isinstance(meta, bytes) else meta.encode(errors="surrogateescape")


def serialize(descs: object) -> bytes:
    if not isinstance(descs, _List):
        raise ArgumentTypeError(f"only descriptor lists are serialized, not {type(descs).__name__}")
    columns = descs._columns()
    metas = columns.each_meta() if columns.metas else []
    text = b"".join(metas)
    head = _SERIALIZED.pack(
        _MAGIC, descs._width == 4, descs._type, bool(text), descs.descCount(), len(text)
    )
    sizes = np.fromiter(map(len, metas if text else ()), np.int64)
    return b"".join([head, columns.table().tobytes(), sizes.tobytes(), text])


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    try:
        magic, is_reg, kind, has_metas, count, text_size = _SERIALIZED.unpack_from(data)
        end = _SERIALIZED.size + 8 * count * (3 + has_metas)
        if magic != _MAGIC or len(data) != end + text_size or has_metas > is_reg:
            raise ValueError("their header or size is wrong")
        words = np.frombuffer(data, np.int64, count * (3 + has_metas), _SERIALIZED.size).copy()
        table, sizes = words[: 3 * count].reshape(-1, 3), words[3 * count :]
        if ((sizes < 0) | (sizes > text_size)).any() or sum(sizes.tolist()) != text_size:
            raise ValueError("their metas have the wrong size")
        descs = (nixlRegDList if is_reg else nixlXferDList)(nixl_mem_t(kind), table)
    except (struct.error, TypeError, ValueError) as error:
        raise nixlMismatchError(f"these bytes are not a list of rowlane.nixl's: {error}") from None
    if has_metas:
        cuts = (end + np.concatenate([[0], sizes.cumsum()])).tolist()
        metas = list(map(bytes(data).__getitem__, map(slice, cuts, cuts[1:])))
        descs._content = descs._columns()._replace(metas=metas)
    return descs
