"""Writes Vortex files with exactly the encodings that a test names.

vortex-data picks its own encodings, and never picks some. These encoders are plain and slow, and
the conformance suite has vortex-data read what they write.
"""

import struct
from typing import NamedTuple

import flatbuffers
import numpy as np
import pyarrow as pa

PTYPES = "u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split()  # noqa: SIM905
UNITS = ["ns", "us", "ms", "s"]


class Node(NamedTuple):
    id: str
    metadata: bytes = b""
    buffers: tuple = ()
    children: tuple = ()


class Layout(NamedTuple):
    id: str
    rows: int
    children: tuple = ()
    metadata: bytes = b""
    array: Node | None = None


def flat(node, rows):
    return Layout("vortex.flat", rows, array=node)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def message(*values):
    """Protobuf fields 1, 2 and so on. None is left out, and a list repeats its field."""
    out = b""
    for field, value in enumerate(values, 1):
        for one in value if isinstance(value, list) else [] if value is None else [value]:
            if isinstance(one, bytes):
                out += varint(field << 3 | 2) + varint(len(one)) + one
            else:
                out += varint(field << 3) + varint(int(one))
    return out


def scalar(value, kind):
    def field(number, content):
        return message(*[None] * (number - 1), content)

    if value is None:
        return field(1, 0)
    if isinstance(value, bool):
        return field(2, value)
    if isinstance(value, str):
        return field(7, value.encode())
    if isinstance(value, list):
        return field(9, message([scalar(one, kind.value_type) for one in value]))
    if isinstance(value, dict):
        return field(9, message([scalar(value[one.name], one.type) for one in kind]))
    if pa.types.is_decimal(kind):
        return field(8, pa.array([value], kind).buffers()[1].to_pybytes())
    if kind in (pa.float32(), pa.float64()):
        return (
            struct.pack("<Bf", 45, value) if kind == pa.float32() else struct.pack("<Bd", 49, value)
        )
    if kind == pa.float16():
        return field(10, np.float16(value).view("u2"))
    return (
        field(4, value)
        if pa.types.is_unsigned_integer(kind)
        else field(3, value << 1 ^ value >> 63)
    )


def ptype(values):
    return PTYPES.index(values.dtype.str[1:])


def trailing(child):
    return () if child is None else (child,)


def primitive(values, valid=None):
    return Node("vortex.primitive", b"", (values.tobytes(),), trailing(valid))


def bools(flags, valid=None, offset=0):
    bits = np.packbits(np.append(np.ones(offset, bool), flags), bitorder="little").tobytes()
    return Node("vortex.bool", message(offset), (bits,), trailing(valid))


def constant(value, kind):
    return Node("vortex.constant", b"", (scalar(value, kind),))


def patches(rows, values, offset=0):
    """The metadata and the children. `values` is a node."""
    rows = (np.asarray(rows) + offset).astype("u4")
    return message(len(rows), offset, ptype(rows)), (primitive(rows), values)


def fastlanes(values, width):
    """Each lane of a block is a stream of bits that runs down its rows of words."""
    size = values.itemsize * 8
    lanes = 1024 // size
    blocks = np.append(values, np.zeros(-len(values) % 1024, values.dtype)).reshape(-1, 1024)
    order = [0, 4, 2, 6, 1, 5, 3, 7]
    firsts = [order[slot // 8] * 16 + slot % 8 * 128 for slot in range(size)]
    fields = blocks.view(f"u{values.itemsize}")[:, np.add.outer(range(lanes), firsts)]
    bits = fields[..., None] >> np.arange(width, dtype=fields.dtype) & 1
    streams = np.packbits(bits.astype("u1").reshape(len(blocks), lanes, size * width), -1, "little")
    return streams.view(fields.dtype).transpose(0, 2, 1).tobytes()


def bit_packed(values, width, valid=None, offset=0):
    """What does not fit becomes a patch."""
    unsigned = values.view(f"u{values.itemsize}")
    misfits = np.flatnonzero(unsigned >> width if width < 8 * values.itemsize else [])
    described, children = patches(misfits, primitive(values[misfits]), offset)
    if not len(misfits):
        described, children = None, ()
    packed = fastlanes(np.append(np.zeros(offset, values.dtype), values), width) if width else b""
    metadata = message(width, offset, described)
    return Node("fastlanes.bitpacked", metadata, (packed,), (*children, *trailing(valid)))


class _Flat:
    """Turns nested lists into a flatbuffer. A table is a list of its fields."""

    def __init__(self):
        self.builder = flatbuffers.Builder()

    def add(self, value):
        builder = self.builder
        if isinstance(value, bytes | str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            builder.StartVector(value.itemsize, len(value), 8)
            for byte in reversed(value.tobytes()):
                builder.PrependByte(byte)
            return builder.EndVector()
        if isinstance(value, tuple):
            offsets = [self.add(one) for one in value]
            builder.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                builder.PrependUOffsetTRelative(offset)
            return builder.EndVector()
        offsets = [one if isinstance(one, np.integer | None) else self.add(one) for one in value]
        builder.StartObject(len(value))
        for slot, one in enumerate(offsets):
            if isinstance(one, np.integer):
                getattr(builder, f"Prepend{one.dtype.name.title()}Slot")(slot, int(one), 0)
            elif one is not None:
                builder.PrependUOffsetTRelativeSlot(slot, one, 0)
        return builder.EndObject()


def flatbuffer(table):
    made = _Flat()
    made.builder.Finish(made.add(table))
    return bytes(made.builder.Output())


def dtype_table(kind, nullable=True):
    u8, types, null = np.uint8, pa.types, np.uint8(nullable)
    if types.is_struct(kind):
        fields = tuple(dtype_table(field.type, field.nullable) for field in kind)
        return [u8(7), [tuple(kind.names), fields, null]]
    if types.is_list(kind):
        return [u8(8), [dtype_table(kind.value_type), null]]
    if types.is_fixed_size_list(kind):
        return [u8(10), [dtype_table(kind.value_type), np.uint32(kind.list_size), null]]
    if types.is_timestamp(kind):
        metadata = bytes([UNITS.index(kind.unit), 0, 0])
        return [u8(9), ["vortex.timestamp", dtype_table(pa.int64(), nullable), metadata]]
    if types.is_decimal(kind):
        return [u8(4), [u8(kind.precision), np.int8(kind.scale), null]]
    if types.is_integer(kind) or types.is_floating(kind):
        return [u8(3), [u8(ptype(np.empty(0, kind.to_pandas_dtype()))), null]]
    return [u8({pa.null(): 1, pa.bool_(): 2, pa.string(): 5, pa.binary(): 6}[kind]), [null]]


def file_bytes(schema, root):
    data, segments, encodings, layouts = bytearray(b"VTXF"), [], {}, {}

    def append(content):
        data.extend(bytes(-len(data) % 64) + content)
        return len(data) - len(content), len(content)

    def serialized(array):
        body, described = bytearray(), []

        def node_table(node):
            numbers = np.arange(len(node.buffers), dtype="u2") + len(described)
            for buffer in node.buffers:
                described.append(
                    (-len(body) % 64, 0 if node.id == "vortex.varbin" else 6, 0, len(buffer))
                )
                body.extend(bytes(-len(body) % 64) + buffer)
            number = np.uint16(encodings.setdefault(node.id, len(encodings)))
            return [number, node.metadata, tuple(map(node_table, node.children)), numbers]

        tree = node_table(array)
        metadata = flatbuffer([tree, np.array(described, "u2,u1,u1,u4")])
        return body + bytes(-len(body) % 8) + metadata + struct.pack("<I", len(metadata))

    def layout_table(layout):
        own = np.array([len(segments)] if layout.array else [], "u4")
        if layout.array:
            segments.append((*append(serialized(layout.array)), 6, 0, 0))
        number = np.uint16(layouts.setdefault(layout.id, len(layouts)))
        children = tuple(map(layout_table, layout.children))
        return [number, np.uint64(layout.rows), layout.metadata, children, own]

    def locator(table):
        offset, size = append(flatbuffer(table))
        return [np.uint64(offset), np.uint32(size), np.uint8(3)]

    tree = layout_table(root)
    ids = (tuple([name] for name in names) for names in (encodings, layouts))
    footer = [*ids, np.array(segments, "u8,u4,u1,u1,u2")]
    dtype = dtype_table(pa.struct(schema), False)
    postscript = flatbuffer([locator(dtype), locator(tree), None, locator(footer)])
    return bytes(data) + postscript + struct.pack("<HH", 1, len(postscript)) + b"VTXF"


def one_column(kind, column, rows=None):
    """A file with the column x, from a layout, or from a node and its rows."""
    column = column if rows is None else flat(column, rows)
    return file_bytes(pa.schema([("x", kind)]), Layout("vortex.struct", column.rows, (column,)))
