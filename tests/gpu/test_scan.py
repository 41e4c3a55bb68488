"""Plans on the device give the CPU's bits, and fail where it does."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from gpu_checks import assert_same_on
from gpu_targets import compiling
from support import refused, write_parquet
from typer.testing import CliRunner
from vortex_cases import CASES, made
from vortex_files import Layout, bit_packed, file_bytes, flat, one_column, primitive

import rowlane as rl
from rowlane._cli.commands import app
from rowlane._decode import gpu, plan, run, run_device
from rowlane._decode.plan import DecodePlan, DecodeStep
from rowlane._decode.run import ChunkPlan, OutputColumn
from rowlane._features import arrow


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    """Whether each launch succeeded. After a failure the host decodes, which could hide a fault."""
    seen, decode = [], run_device.decode
    monkeypatch.setattr(run_device, "decode", lambda *a: seen.append(decode(*a)) or seen[-1])
    return seen


def written(path, kind, node, rows):
    path.write_bytes(one_column(kind, node, rows))
    return rl.open(path)


def feature_for(name, kind):
    if pa.types.is_struct(kind):
        return feature_for(f"{name}.{kind[0].name}", kind[0].type)
    inner, _ = arrow.element_type(kind.value_type if pa.types.is_list(kind) else kind)
    if pa.types.is_decimal(inner):
        return rl.column(name, dtype="float64", fill=1)
    return rl.hashed(name, 1000) if arrow.is_text(inner) else rl.column(name, fill=1)


@pytest.mark.parametrize("name", [name for name in CASES if name != "lists-structs"])
def test_an_encoding_gives_the_cpus_values(device, tmp_path, outcomes, name):
    for package in ("zstandard",) * ("zstd" in name) + ("vortex",) * needs_vortex_data(name):
        pytest.importorskip(package)
    for rows, has_nulls in (1100, False), (900, True):
        rows //= 50 if name == "fixed_lists-alp_rd-4" else 1  # each has a hundred values
        expected, node = made(name, rows, has_nulls)
        dataset = written(tmp_path / str(rows), expected.type, node, rows)
        features = {"x": feature_for("x", expected.type)}
        some = dataset.split([0.5, 0.5])[0] if has_nulls else dataset
        assert_same_on(device, some.read(features, device=device), some.read(features))
    assert all(outcomes)
    assert outcomes or pa.types.is_list(expected.type)


def test_transforms_give_the_cpus_values(device, tmp_path):
    expected, node = made(next(iter(CASES)), 300, True)
    dataset = written(tmp_path / "a", expected.type, node, 300)
    scaled = rl.standardize(rl.log1p(rl.clip(rl.column("x", fill="mean"), 0, None)))
    ids = rl.hashed([rl.bucket("x", quantiles=4), rl.valid("x")], 99)
    rows = dataset.pack({"x": rl.stack([scaled, rl.valid("x")], dtype="float32"), "ids": ids})
    on_host = dataset.read(rows.features)
    assert_same_on(device, dataset.read(rows.features, device=device), on_host)
    assert_same_on(device, rows.to(device).take(range(300), device=device), on_host)


def needs_vortex_data(name):
    return any(word in name for word in ("delta", "zstd-num"))


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_every_packed_width(device, size):
    rng, dtype, rows = np.random.default_rng(size), np.dtype(f"u{size}"), range(1000, 2000)
    widths = {*range(0, 8 * size, size), 1, 8 * size - 1, 8 * size}
    data = pa.py_buffer(rng.bytes(3 * 1024 * size))
    steps = [DecodeStep(plan.UNPACK, size, width, 77, 5, data=data) for width in widths - {0}]
    plans = [DecodePlan(2000, (step,)) for step in steps]
    assert_decodes_alike(device, [OutputColumn([ChunkPlan(0, one)]) for one in plans], rows, dtype)


def assert_decodes_alike(device, jobs, rows, dtype, span=1):
    expected = np.empty((len(rows) * span, len(jobs)), dtype)
    got = torch.empty(expected.shape, dtype=getattr(torch, expected.dtype.name), device=device)
    is_sound = run.decode(jobs, rows, expected, span)
    assert run_device.decode(jobs, rows, got, span) == is_sound
    if is_sound:
        assert_same_on(device, got, expected)
    return is_sound


def test_every_register_and_tables_of_tables(device):
    def counting(step):
        return plan.sequence(1500, step, step)

    deep = counting(1)
    for step in range(2, plan.REGISTERS + 1):
        deep = counting(step).folded(deep, DecodeStep(plan.COMBINE, a=3))
    flags = plan.looked_up(plan.sequence(1500, 0, 1), plan.from_array(np.arange(1500) % 3))
    valid = flags
    for _ in range(plan.REGISTERS - 1):
        valid = plan.masked(flags, valid)
    nested = plan.looked_up(
        flags, plan.looked_up(DecodePlan(3, flags.steps), plan.looked_up(flags, deep))
    )
    jobs = [
        OutputColumn([ChunkPlan(0, deep, valid)], fill=-9),
        OutputColumn([ChunkPlan(0, nested)]),
    ]
    assert assert_decodes_alike(device, jobs, range(1500), "i8")


@pytest.mark.parametrize("rows", [range(3, 290), np.array([0, 42, 43, 142, 299])])
def test_chunks_may_end_within_a_fixed_size_list(device, rows):
    cuts = [0, 1, 300, 301, 1000, 2100]
    pieces = [
        ChunkPlan(start, plan.from_array(np.arange(start, stop, dtype="i2")))
        for start, stop in itertools.pairwise(cuts)
    ]
    assert assert_decodes_alike(device, [OutputColumn(pieces)], rows, "i2", span=7)


def test_casts_keep_every_bit(device):
    rng = np.random.default_rng(0)
    words = np.frombuffer(rng.bytes(8 * 1000), "u8").copy()
    words[:300] |= np.uint64(0x7FF << 52 | 0xFF << 23)  # NaNs of both sizes, with payloads
    words[300:600] >>= rng.integers(0, 64, 300, "u8")  # small integers, and subnormal floats
    doubles = np.where(abs(words.view("f8")) > 3e38, np.inf, words.view("f8"))
    for values, step, dtype in [
        (words, DecodeStep(plan.TO_FLOAT, 4, a=1), "f4"),
        (words, DecodeStep(plan.TO_FLOAT, 8, a=1), "f8"),
        (words.view("i8"), DecodeStep(plan.TO_FLOAT, 4), "f4"),
        (words.view("f4")[::2], DecodeStep(plan.RESIZE, 8), "f8"),
        (doubles, DecodeStep(plan.RESIZE, 4), "f4"),
    ]:
        jobs = [OutputColumn([ChunkPlan(0, plan.from_array(values))], (step,))]
        assert assert_decodes_alike(device, jobs, range(1000), dtype)


def test_what_only_decoding_shows_is_a_failure(device):
    three, codes = plan.from_array(np.arange(3)), plan.from_array(np.array([0, -1, 2**40]))
    for job in [
        OutputColumn([ChunkPlan(0, plan.looked_up(codes, three))]),
        OutputColumn([ChunkPlan(0, plan.looked_up(three, DecodePlan(0, three.steps)))]),
        OutputColumn([ChunkPlan(0, plan.looked_up(three, plan.looked_up(codes, three)))]),
        OutputColumn(
            [ChunkPlan(0, DecodePlan(3, (DecodeStep(plan.RUNS, keys=three, table=three),)))]
        ),
        OutputColumn([ChunkPlan(0, three, three)], fill=None),
        OutputColumn(
            [ChunkPlan(0, plan.from_array(np.array([0, 1, 1e300])))], (DecodeStep(plan.RESIZE, 4),)
        ),
    ]:
        assert not assert_decodes_alike(device, [job], range(3), "i4")


def test_a_value_that_does_not_fit_is_named(device, tmp_path):
    dataset = written(tmp_path / "a", pa.int64(), primitive(np.array([1, 300])), 2)
    with refused(ValueError, "column 'x'.*300"):
        dataset.read({"x": rl.column("x", dtype="int8")}, device=device)


@pytest.fixture
def mixed(tmp_path):
    """Vortex chunks of several sizes, and then a Parquet file."""
    values = np.random.default_rng(0).integers(0, 100, 1500).astype("u2")
    chunks = [flat(bit_packed(one, 7), len(one)) for one in np.split(values, [5, 1100])]
    (tmp_path / "a").write_bytes(one_column(pa.uint16(), Layout("vortex.chunked", 1500, chunks)))
    write_parquet(tmp_path / "b", {"x": values[:300], "seen": [[1, 2], [], [3]] * 100})
    return rl.open(tmp_path)


FEATURES = {
    "matrix": rl.stack(["x", rl.row_index(), rl.valid("x")], dtype="float32"),
    "half": rl.column("x", dtype="float16"),
    "seen": "seen",
}


def test_read_scan_and_take_over_mixed_files(device, mixed, outcomes):
    assert_same_on(device, mixed.read(FEATURES, device=device), mixed.read(FEATURES))
    assert_same_on(
        device, mixed.take([1700, 3], FEATURES, device=device), mixed.take([1700, 3], FEATURES)
    )
    scans = (mixed.scan(FEATURES, batch_rows=700, device=one) for one in (device, None))
    for got, expected in zip(*scans, strict=True):
        assert_same_on(device, got, expected)
    assert outcomes
    assert all(outcomes)
    nothing = mixed.filter(pa.compute.field("x") > 100)
    assert_same_on(device, nothing.read(FEATURES, device=device), nothing.read(FEATURES))


def test_out_is_filled_wherever_it_lies(device, mixed):
    features = {"own": "x", "strided": "x", "array": "x", "brain": rl.column("x", dtype="bfloat16")}
    own, wide = (torch.empty(n, dtype=torch.uint16, device=device) for n in (1800, 3600))
    out, expected = (
        {"own": own, "strided": wide[::2], "array": np.empty(1800, "u2")},
        mixed.read(["x"])["x"],
    )
    got = mixed.read(features, out=out, device=device)
    assert all(got[name] is out[name] for name in out)
    assert own._version > 0
    for name in features:
        assert got[name].tolist() == expected.tolist()


def test_bfloat16_from_a_file_keeps_its_bits(device, tmp_path):
    bits = np.int16([[0x7F81, -1], [-0x8000, 1]])
    values = torch.from_numpy(bits).view(torch.bfloat16)
    data = rl.open(write_parquet(tmp_path / "x.parquet", rl.open({"x": values}).to_arrow()))
    out = {"array": np.empty(bits.shape, np.float32)}
    got = data.read({"x": "x", "array": "x"}, out=out, device=device)
    assert got["x"].dtype == torch.bfloat16
    assert_same_on(device, got["x"].view(torch.int16), bits)
    assert out["array"].tobytes() == values.float().numpy().tobytes()


def test_scan_says_which_columns_the_host_decodes(device, tmp_path):
    words, node = made("dictionary-varbin", 50, False)
    columns = [flat(primitive(np.arange(50)), 50), flat(node, 50)]
    schema = pa.schema({"count": pa.int64(), "city": words.type})
    (tmp_path / "a").write_bytes(file_bytes(schema, Layout("vortex.struct", 50, columns)))
    done = CliRunner().invoke(app, ["scan", str(tmp_path / "a"), "--device", device])
    assert done.exit_code == 0, done.exception
    _, columns = done.output.split("decoded on the host")
    assert "city" in columns
    assert "count" not in columns


def test_one_kernel_serves_every_file_on_both_makes(device, mixed):
    with compiling(gpu.decode) as assembly:
        mixed.read(FEATURES, device=device)
    assert len(assembly) == 2
    assert "fma.rn" not in assembly[0]
