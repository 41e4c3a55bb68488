"""The table at the end of a run: every figure that has a target, and those that explain them."""

import collections
from typing import NamedTuple

from benchmarks.gpu.parts import TESTS
from benchmarks.gpu.sizes import BATCHES, SIZES

FILE = "summary.md"
MOST_NAMED_TESTS = 12


class Row(NamedTuple):
    part: str
    name: str
    title: str
    must: float | None = None
    aim: float | None = None
    unit: str = "x"

    def shown(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value * (100 if self.unit == '%' else 1):.3g}{self.unit}"


def _by_batch(part: str, title: str, *rest, suffix: str = "") -> list[Row]:
    return [
        Row(part, f"{part}.{label}{suffix}", f"{title}, batch {size:,}", *rest)
        for label, size in BATCHES.items()
    ]


def _by_threads(name: str, title: str, *targets, suffix: str = "") -> list[Row]:
    """The targets are for the most threads."""
    *fewer, most = SIZES["full"].threads[bool(suffix) :]
    return [
        Row("threads", f"{name}.{count}{suffix}", title.format(count), *targets * (count == most))
        for count in (*fewer, most)
    ]


_SMALL_FROM_DEVICE, _LARGE_FROM_DEVICE = _by_batch("from_device", "Loader from device memory", 1, 2)
ROWS = [
    *_by_batch("from_host", "Loader from host memory", 2.5, 5),
    _SMALL_FROM_DEVICE._replace(must=None, aim=None),
    _LARGE_FROM_DEVICE,
    *_by_batch("from_pinned", "Reading pinned records / fetch and copy"),
    *(
        row
        for bits in (7, 20)
        for row in (
            Row(
                "unpack", f"unpack.{bits}.fused", f"Fused unpack / two kernels, {bits} bits", 1.2, 2
            ),
            Row("unpack", f"unpack.{bits}.of_copy", "Its bytes / a copy's", 0.5, 0.9, "%"),
        )
    ),
    Row("vortex", "vortex.peers", "Vortex / vortex-data, Polars and a copy", 3, 10),
    Row("vortex", "vortex.own_cpu", "Vortex / our CPU's read and a copy"),
    Row("index", "index.backward.small_sets", "Index backward, 64 to 4,096 unique", 1.5, 4),
    Row("index", "index.backward.grid", "Index backward, the grid", 1.2, 3),
    Row("index", "index.autograd.grid", "The same through autograd"),
    Row("index", "index.accelerated.grid", "index_put_ under accelerate, the grid"),
    Row("index", "index.scatter_add.grid", "scatter_add, the grid"),
    *_by_batch("training", "Training from host rows / one batch", 0.9, 0.99),
    *_by_batch("training", "The loop's time in next", None, None, "%", suffix=".waited"),
    *_by_threads("packing", "Packing on {} threads / on one", 8, 14, suffix=".of_one"),
    *_by_threads("packing", "Packing / read_table, on {}"),
    *_by_threads("later_epochs", "Later epochs / np.take, on {}", 2, 5),
    *_by_threads("first_epoch", "First epoch / best peer, on {}"),
]


def _tests(entries: list[dict]) -> dict[str, str]:
    """Each test's result. One that fails after it has passed, in its teardown, has failed."""
    return {one["test"]: one["result"] for one in entries if "test" in one}


def faults(entries: list[dict]) -> list[str]:
    reasons = {one["part"]: f" ({one['reason']})" for one in entries if "reason" in one}
    found = [
        f"{one['part']}: {one['outcome']}{reasons.get(one['part'], '')}"
        for one in entries
        if one.get("outcome", "done") != "done"
    ]
    failed = [name for name, result in _tests(entries).items() if result == "failed"]
    if len(failed) > MOST_NAMED_TESTS:
        failed[MOST_NAMED_TESTS:] = [f"and {len(failed) - MOST_NAMED_TESTS} more tests"]
    return found + failed


def _verdict(row: Row, value: float) -> str:
    if row.must is None:
        return ""
    return "Aim met" if value >= row.aim else "Must met" if value >= row.must else "MISSED"


def _absence(own: list[dict]) -> str:
    if not own:
        return "the part was not run"
    reasons = [one["reason"] for one in own if "reason" in one]
    return (reasons or [own[-1].get("outcome", "the part did not end")])[0]


def summary(entries: list[dict]) -> str:
    by_part = collections.defaultdict(list)
    for entry in entries:
        by_part[entry["part"]].append(entry)
    machine = {one["name"]: one["note"] for one in by_part["machine"] if "name" in one}
    card, cpu = machine.get("card", "no card"), machine.get("cpu", "")
    lines = [f"{'; '.join(machine.values())}.", ""]
    if by_part[TESTS]:
        results = _tests(entries)
        counts = collections.Counter(results.values())
        collected = max(one.get("collected", 0) for one in by_part[TESTS])
        counts["did not end"] = max(0, collected - sum("::" in name for name in results))
        lines += [f"Tests: {', '.join(f'{n} {result}' for result, n in counts.items())}.", ""]
    if found := faults(entries):
        lines += [*(f"- {fault}" for fault in found), ""]
    lines += ["| Measure | On | Figure | Rounds | Must | Aim | Verdict | Note |", "|---" * 8 + "|"]
    for row in ROWS:
        figures = [one for one in by_part[row.part] if one.get("name") == row.name]
        shown, rounds, verdict, note = "", "", "not measured", _absence(by_part[row.part])
        if figures and card == "interpreter":
            verdict, note = "ran; no timing", ""
        elif figures:
            value, note, samples = (figures[-1][key] for key in ("value", "note", "samples"))
            shown, verdict = row.shown(value), _verdict(row, value)
            if samples:
                rounds = f"{len(samples)}: {row.shown(min(samples))} to {row.shown(max(samples))}"
        hardware, targets = cpu if row.part == "threads" else card, map(row.shown, row[3:5])
        cells = row.title, hardware, shown, rounds, *targets, verdict, note.replace("|", "/")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
