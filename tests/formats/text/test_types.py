"""A column's type comes from all of its values, in whichever blocks and files they lie."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal

import hypothesis
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from support import refused

import rowlane as rl
from rowlane._formats.text import cells
from rowlane._formats.text.evidence import INTEGER, POINT

TEXT = object()
NOON = datetime(2024, 1, 31, 12, 30)
CASES = [
    (["1", "", "NA", "null", "-7"], pa.array([1, None, None, None, -7])),
    (["9223372036854775807", "-9223372036854775808"], pa.array([2**63 - 1, -(2**63)])),
    (["1", "2.50", "NA", "1e3", "-inf"], pa.array([1, 2.5, None, 1000, -math.inf])),
    (["true", "", "FALSE", "NA"], pa.array([True, None, False, None])),
    (["", ""], pa.nulls(2)),
    (["2024-01-31", "NA"], pa.array([NOON.date(), None])),
    (["2024-01-31", "2024-01-31T12:30"], pa.array([datetime(2024, 1, 31), NOON])),
    (
        ["2024-01-31 13:30:00+01:00", "2024-01-31T12:30:00Z"],
        pa.array([NOON.replace(tzinfo=UTC)] * 2),
    ),
    (["1970-01-01", "1970-01-01 00:00:00.000000001"], pa.array([0, 1], pa.timestamp("ns"))),
    (["1/2/2024 12:30 PM", "1/31/2024 12:30 PM"], pa.array([NOON.replace(day=2), NOON])),
    (["1", "", "007"], pa.array(["1", None, "007"])),
    (["1", "9223372036854775808"], TEXT),
    (["9007199254740993", "0.5"], TEXT),
    (["1.50", "+2", "NA", "x"], TEXT),
    (["NA", "SE", "null"], TEXT),
    (["1", "0x1F"], TEXT),
    (["1.5", "12e45678"], TEXT),
    (["1", "true"], TEXT),
    (["3,10", "4"], TEXT),
    (["100,200,300", "4"], TEXT),
    (["01/02/2024", "03/04/2024"], TEXT),
    (["13/02/2024", "02/13/2024"], TEXT),
    (["13/01/2024", "30/02/2024"], TEXT),
    (["2024-01-31", "2024-02-30"], TEXT),
    (["2024-01-31 12:30:00", "2024-01-31 12:30:00Z"], TEXT),
    ([" a ", "b"], TEXT),
]


def lines(values, separator="\t"):
    return f"x{separator}n\n" + "".join(f"{value}{separator}1\n" for value in values)


@pytest.mark.parametrize(("values", "expected"), CASES, ids=[" ".join(case[0]) for case in CASES])
def test_in_one_block_or_a_file_each(opened, tmp_path, values, expected):
    expected = pa.array(values) if expected is TEXT else expected
    paths = [tmp_path / f"{number}.tsv" for number in range(len(values))]
    for path, value in zip(paths, values, strict=True):
        path.write_text(lines([value]))
    assert opened(lines(values), "a.tsv").to_arrow()["x"].combine_chunks() == expected
    assert rl.open(paths).to_arrow()["x"].combine_chunks() == expected
    assert rl.open(paths[::-1]).to_arrow()["x"].combine_chunks() == expected[::-1]


def test_a_late_word_gives_every_number_its_spelling_back(opened, small_blocks):
    values = ["1", "-20", "NA", "1.50", "1e3", "30000000000"] * 30 + ["n.a."]
    dataset = opened(lines(values))
    assert dataset.to_arrow()["x"].to_pylist() == values
    with refused(ValueError, r"not numbers.* row 181 of '.*a.csv' holds 'n.a.'.*rl.csv.*nulls"):
        dataset.read(["x"])
    numbers = opened(lines(values), nulls=["NA", "n.a."]).to_arrow()["x"].to_pylist()
    assert numbers[-7:] == [1, -20, None, 1.5, 1000, 3e10, None]


@pytest.mark.parametrize(
    ("values", "remark", "options", "expected"),
    [
        (["01/02/2024"], "day-first", {"date_format": "%d/%m/%Y"}, [date(2024, 2, 1)]),
        (["31.1.24"], "date_format", {"date_format": "%d.%m.%y"}, [NOON.date()]),
        (["1,234"], "thousands.*decimal=", {"decimal": ","}, [1.234]),
        (["1.234"], "thousands.*decimal=", {"decimal": ","}, [1234]),
        (["1,234"], "thousands.*decimal=", {"decimal": "."}, [1234]),
        (["NA"], r"nulls=\['NA'\]", {"nulls": ["NA"]}, [None]),
        (["007"], "types", {"types": {"x": "int8"}}, [7]),
        (["kg", "1"], "holds 'kg'", {"nulls": ["kg"]}, [None, 1]),
    ],
)
def test_what_is_doubtful_stays_text_and_says_why(opened, values, remark, options, expected):
    dataset = opened(lines(values, ";"))
    assert dataset.to_arrow()["x"].to_pylist() == values
    with refused(ValueError, remark):
        dataset.read({"m": rl.stack(["n", "x"])})
    assert opened(lines(values, ";"), **options).to_arrow()["x"].to_pylist() == expected


def test_other_columns_show_the_decimal_mark(opened):
    assert opened("a;b\n1.234;0,5\n").to_arrow().to_pylist() == [{"a": 1234, "b": 0.5}]
    assert opened("a;b\n1.234;0.5\n").to_arrow().to_pylist() == [{"a": 1.234, "b": 0.5}]


@pytest.mark.parametrize(
    ("kind", "options", "cell", "value", "wrong"),
    [
        ("uint64", {}, "18446744073709551615", 2**64 - 1, "-1"),
        ("int32", {}, "12.0", 12, "12.5"),
        ("int32", {"decimal": ","}, "1.000", 1000, "1.5"),
        ("float32", {}, "0.5", 0.5, "1e39"),
        ("float64", {}, "NA", None, "1,234"),
        (pa.decimal128(5, 2), {"decimal": ","}, "1,10", Decimal("1.10"), "1,101"),
        ("bool", {}, "1", True, "2"),
        ("date32", {"date_format": "%Y%m%d"}, "20240131", NOON.date(), "20240231"),
        ("date32", {}, "2024-01-31 00:00", NOON.date(), "2024-01-31 12:30"),
        pytest.param(
            *(
                pa.timestamp("s", "+01:00"),
                {},
                "2024-01-31 13:30",
                NOON.replace(tzinfo=UTC),
                "noon",
            ),
            marks=pytest.mark.xfail(
                pa.__version__.startswith("21."), reason="it computes in no zone that is an offset"
            ),
        ),
    ],
)
def test_a_named_type_is_kept_or_the_line_is_named(opened, kind, options, cell, value, wrong):
    options = options | {"types": {"x": kind}}
    assert opened(lines([cell]), **options).to_arrow()["x"].to_pylist() == [value]
    with refused(ValueError, f"line 3 .* has '{wrong}' in column 'x'"):
        opened(lines([cell, wrong, cell]), **options)


def test_named_strings_and_unknown_names(opened):
    column = opened(lines(["1", "NA", ""]), types={"x": str}).to_arrow()["x"]
    assert column.to_pylist() == ["1", "NA", None]
    with refused(KeyError, "Did you mean 'x'"):
        opened(lines(["1"]), types={"X": "int8"})


NUMBERS = st.integers(-(2**64), 2**64) | st.integers(-999, 999) | st.floats(allow_nan=False)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.lists(NUMBERS.map(str) | st.text("0019-.e/:", max_size=21), max_size=4))
def test_the_kernel_casts_as_python_does(values):
    column = cells.examine(pa.array([*values, "0"]), cells.Rules(separator=","))
    if column.values is not None:
        convert = {INTEGER: int, POINT: float}[column.reading]
        assert column.values.to_pylist()[:-1] == [convert(one) if one else None for one in values]
    if column.cells is None:
        assert column.values.cast("string").fill_null("").to_pylist()[:-1] == values
    if all(one.removeprefix("-").isdigit() and str(int(one)) == one for one in values):
        fits = all(-(2**63) <= int(one) < 2**63 for one in values)
        assert column.evidence.readings >= {INTEGER} if fits else column.values is None
