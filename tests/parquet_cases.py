"""Tables of every type that the page loop decodes, and the ways that writers have to store them."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq


def table(rows, seed=0):
    rng = np.random.default_rng(seed)

    def nulls(share, count=rows):
        """Scattered, and also in long stretches with none or nothing else."""
        mask = rng.random(count) < share
        mask[count // 3 : count // 2], mask[count // 2 : count // 2 + count // 10] = False, True
        return mask

    def integers(dtype, count=rows):
        return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)

    def few(distinct, count=rows):
        return np.minimum(rng.zipf(1.3, count), distinct)

    def strings(numbers, kind="string", mask=None):
        return pa.array([f"{'é/' * (n % 29)}{n}" * (n > 1) for n in numbers.tolist()], kind, mask)

    def lists(make_items, longest=6, builder=pa.ListArray, hidden=False):
        mask = nulls(0.1) | hidden
        offsets = np.append(0, (rng.integers(0, longest, rows) * ~mask).cumsum())
        return builder.from_arrays(offsets, make_items(offsets[-1]), mask=pa.array(mask))

    def decimals(digits):
        values = rng.integers(1 - 10**digits, 10**digits, rows).tolist()
        return pa.array(
            [Decimal(one) / 100 for one in values], pa.decimal128(digits, 2), nulls(0.1)
        )

    inner = pa.StructArray.from_arrays([few(9)], ["c"], mask=pa.array(nulls(0.2)))
    no_struct = nulls(0.2)  # pyarrow 21 cannot write a list that has items under a null
    own_lists = lists(lambda count: few(9, count), hidden=no_struct)
    fields = [pa.array(few(99), mask=nulls(0.2)), inner, own_lists]
    columns = {
        **{name: pa.array(integers(name), mask=nulls(0.2)) for name in ("i1", "u1", "i2", "u2")},
        **{name: pa.array(integers(name)) for name in ("i4", "u4", "i8", "u8")},
        "required": few(300),
        "constant": np.full(rows, 7),
        "rising": pa.array(few(1000).cumsum(), pa.timestamp("us", "UTC"), nulls(0.01)),
        "date": pa.array(few(70_000).astype("int32"), pa.date32()),
        "absent": pa.nulls(rows, pa.int32()),
        "f4": pa.array(rng.normal(size=rows).astype("float32"), mask=nulls(0.5)),
        "f8": pa.array(rng.normal(size=rows).round(2), mask=nulls(0.9)),
        "flag": pa.array(few(2) == 2, mask=nulls(0.1)),
        "cents": decimals(5),
        "money": decimals(18),
        "city": strings(few(40), mask=nulls(0.2)),
        "url": strings(np.sort(rng.integers(0, rows, rows)), "large_string", nulls(0.2)),
        "bytes": strings(few(10**6), "binary"),
        "no_text": pa.nulls(rows, pa.string()),
        "seen": lists(lambda count: pa.array(few(10**5, count), mask=nulls(0.1, count))),
        "tags": lists(lambda count: strings(few(999, count)), 3, pa.LargeListArray),
        "vector": pa.FixedSizeListArray.from_arrays(rng.random(3 * rows, "float32"), 3),
        "struct": pa.StructArray.from_arrays(fields, [*"abl"], mask=pa.array(no_struct)),
    }
    made = pa.table(columns)
    return made.cast(pa.schema(one.with_nullable(one.name != "required") for one in made.schema))


def _pyarrow(**options):
    return lambda table, path: pq.write_table(table, path, **options)


def _encoded(by_type, **options):
    def write(table, path):
        pq.write_table(table[:0], path, store_decimal_as_integer=True)
        leaves = pq.ParquetFile(path).schema
        encodings = {
            one.path: by_type[one.physical_type] for one in leaves if one.physical_type in by_type
        }
        own = {"use_dictionary": False, "store_decimal_as_integer": True}
        pq.write_table(table, path, column_encoding=encodings, **own, **options)

    return write


def _polars(table, path):
    import polars

    polars.from_arrow(table).write_parquet(path, data_page_size=3000)


def _duckdb(version):
    def write(table, path):
        import duckdb

        with duckdb.connect() as connection:
            # pyarrow cannot read its deltas where they take 33 bits.
            halved = {
                name: pc.shift_right(table[name], pa.scalar(1, name))
                for name in {"i4", "u4"} & {*table.column_names}
            }
            connection.register(
                "written",
                pa.table(dict(zip(table.column_names, table.columns, strict=True)) | halved),
            )
            connection.execute(
                f"copy written to '{path}' (format parquet, parquet_version {version})"
            )

    return write


SMALL_PAGES = {"data_page_size": 700, "write_batch_size": 77}
_V1 = {"data_page_version": "1.0"}
_DELTAS = {"INT32": "DELTA_BINARY_PACKED", "INT64": "DELTA_BINARY_PACKED"}
_SPLIT = dict.fromkeys(["INT32", "INT64", "FLOAT", "DOUBLE"], "BYTE_STREAM_SPLIT")
WRITERS = {
    "default": _pyarrow(),
    "v2_zstd": _pyarrow(data_page_version="2.0", compression="zstd", **SMALL_PAGES),
    "plain": _pyarrow(**_V1, use_dictionary=False, compression=None, write_page_checksum=True),
    "dictionary_overflows": _pyarrow(dictionary_pagesize_limit=900, **_V1, **SMALL_PAGES),
    "small_groups": _pyarrow(row_group_size=777, write_page_checksum=True),
    "deltas": _encoded(_DELTAS | {"BYTE_ARRAY": "DELTA_BYTE_ARRAY", "BOOLEAN": "RLE"}, **_V1),
    "split": _encoded(_SPLIT | {"BYTE_ARRAY": "DELTA_LENGTH_BYTE_ARRAY"}, data_page_version="2.0"),
    "polars": _polars,
    "duckdb": _duckdb("v1"),
    "duckdb_v2": _duckdb("v2"),
}
