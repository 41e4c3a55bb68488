import io
import json
import logging
import logging.handlers
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
import torch
import vortex
from support import numbered, python, refused, run_python, write_parquet
from trace_sql import sql

import rowlane as rl

pytestmark = pytest.mark.skipif(
    shutil.which("node") is None, reason="Perfetto's processor needs Node.js"
)

PROBLEMS = (
    "select name from stats where value > 0 and (severity != 'info' or name like 'misplaced%')"
)
ON_THREADS = "slice s join thread_track t on s.track_id = t.id join thread using (utid)"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.pb"


def query(path, *queries):
    """The rows of each query as tuples, over all files of a trace, which must load cleanly."""
    data = b"".join(file.read_bytes() for file in sorted(path.parent.glob("trace*.pb")))
    problems, *results = sql(data, PROBLEMS, *queries)
    assert problems == []
    return [[tuple(row.values()) for row in rows] for rows in results]


def test_spans_nest_on_their_threads_with_their_durations(path):
    def work():
        with rl.trace.span("outer"), rl.trace.span("inner"):
            time.sleep(0.02)

    before = time.time_ns()
    with rl.trace.record(path):
        work()
        (thread := threading.Thread(target=work, name="other")).start()
        thread.join()
    work()
    (spans,) = query(
        path, f"select thread.name a, s.name b, depth, dur, ts from {ON_THREADS} order by ts"
    )
    names = threading.current_thread().name, "other"
    assert [span[:3] for span in spans] == [
        (name, *one) for name in names for one in (("outer", 0), ("inner", 1))
    ]
    assert all(dur >= 20e6 and before < ts < time.time_ns() for *_, dur, ts in spans)


def test_arguments_keep_their_types(path):
    class Broken:
        def __str__(self):
            raise RuntimeError

    changing = [1, "a"]
    given = {
        "name": "é\ud800<b>",
        "flag": True,
        "count": np.int8(-3),
        "loss": torch.tensor(0.25),
        "huge": 10**30,
        "none": None,
        "array": np.zeros((1000, 3), "f4"),
        "list": changing,
        "dict": {"k": 1.5},
        "broken": Broken(),
    }
    with rl.trace.record(path), pytest.raises(KeyError), rl.trace.span("step", **given):
        {}[changing.clear()]
    (rows,) = query(
        path, "select key, value_type, display_value from slice join args using (arg_set_id)"
    )
    assert {
        key.removeprefix("debug."): tuple(rest) for key, *rest in rows if key.startswith("debug.")
    } == {
        "name": ("string", "é\\ud800<b>"),
        "flag": ("bool", "true"),
        "count": ("int", "-3"),
        "loss": ("real", "0.25"),
        "huge": ("string", str(10**30)),
        "none": ("string", "None"),
        "array": ("string", "float32[1000, 3]"),
        "list[0]": ("int", "1"),
        "list[1]": ("string", "a"),
        "dict.k": ("real", "1.5"),
        "broken": ("string", "<Broken: RuntimeError>"),
        "error": ("string", "KeyError"),
    }


def test_with_tracing_off_no_argument_is_touched(path):
    touched = []

    class Watched:
        def __getattribute__(self, name):
            touched.append(name)

        def __str__(self):
            touched.append("str")

    with rl.trace.record(path):
        pass
    with rl.trace.span("step", value=Watched()):
        pass
    assert touched == []


def test_log_records_come_with_their_arguments(path, caplog):
    plain_format = logging.Handler.format
    with rl.trace.record(path):
        logging.getLogger("train").warning("loss %f at %s", 0.5, "step")
        logging.getLogger("train").debug("below the level")
    assert (logging.Handler.format, caplog.messages) == (plain_format, ["loss 0.500000 at step"])
    fields = ", ".join(
        f"extract_arg(arg_set_id, 'debug.{key}') c{at}"
        for at, key in enumerate(["level", "logger", "args[0]", "args[1]"])
    )
    assert query(path, f"select name, {fields} from slice") == [
        [("loss %f at %s", "WARNING", "train", 0.5, "step")]
    ]


class Redacting(logging.Formatter):
    def format(self, record):
        return super().format(record).replace("hunter2", "***")


def redact(record):
    record.msg, record.args = record.getMessage().replace("hunter2", "***"), ()
    return True


@pytest.mark.parametrize("by", ["logger", "handler", "formatter", "listener", "pattern", "key"])
def test_a_trace_holds_no_more_of_a_log_than_its_handler_prints(path, by):
    logger, handler = logging.Logger("train"), logging.StreamHandler(io.StringIO())
    listener = logging.handlers.QueueListener(queue.Queue(), handler)
    logger.addHandler(
        logging.handlers.QueueHandler(listener.queue) if by == "listener" else handler
    )
    if by == "formatter":
        handler.setFormatter(Redacting())
    elif by in ("logger", "handler", "listener"):
        (logger if by == "logger" else handler).addFilter(redact)
    call = {
        "pattern": ("token %.3s", "***hunter2"),
        "key": ("token %(shown)s", {"shown": "***", "token": "hunter2"}),
    }.get(by, ("token %s", "hunter2"))
    with rl.trace.record(path):
        listener.start()
        logger.warning(*call)
        listener.stop()
    assert handler.stream.getvalue() == "token ***\n"
    assert b"token ***" in path.read_bytes()
    assert b"hunter2" not in path.read_bytes()


def test_arrows_lead_from_an_event_to_each_dependant(path):
    def named(name, action=int):
        def command():
            action()

        command.__name__ = name
        return command

    gate = threading.Event()
    with rl.trace.record(path), rl.Queue() as first, rl.Queue(in_order=False) as second:
        source = first.submit(named("source", gate.wait))
        left, right = (second.submit(named(name), after=[source]) for name in ("left", "right"))
        gate.set()
        left.wait(), right.wait()
        first.submit(named("late"), after=[left, right])
    arrows, tracks = query(
        path,
        "select a.name x, b.name y from flow "
        "join slice a on a.id = slice_out join slice b on b.id = slice_in",
        "select s.name x, t.name y from slice s "
        "join track t on t.id = track_id where t.name like 'queue%'",
    )
    assert sorted(arrows) == [
        ("left", "late"),
        ("right", "late"),
        ("source", "left"),
        ("source", "right"),
    ]
    queue_of = dict(tracks)
    assert queue_of["source"] == queue_of["late"] != queue_of["left"] == queue_of["right"]


def stage_counts(path):
    counts, unclosed = query(
        path,
        f"select s.name, count(*) n from {ON_THREADS} group by 1",
        f"select s.name from {ON_THREADS} where dur < 0",
    )
    assert unclosed == []
    return dict(counts)


@pytest.mark.parametrize("writer", ["parquet", "parquet_v2", "vortex", "feather"])
def test_every_stage_of_packing_has_a_span(path, tmp_path, writer):
    table, file = (
        pa.table({"a": np.arange(100_000), "b": np.arange(100_000) % 7}),
        tmp_path / "data",
    )
    {
        "parquet": lambda: write_parquet(file, table),
        "parquet_v2": lambda: write_parquet(
            file, table, compression="zstd", data_page_version="2.0"
        ),
        "vortex": lambda: vortex.io.write(table, str(file)),
        "feather": lambda: write_ipc(file, table),
    }[writer]()
    with rl.trace.record(path):
        assert rl.open(file).pack(["a", "b"])[-1]["a"] == 99_999
    expected = {"open", "read", "decode", "convert", "pack", "encode", "write", "fetch", "unpack"}
    assert set(stage_counts(path)) >= expected | ({"decompress"} if writer == "feather" else set())


def write_ipc(file, table):
    with pa.ipc.new_file(
        file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("transform", [None, lambda batch, rng: batch])
def test_a_loaders_spans_and_counters(path, transform):
    loader = rl.Loader(numbered(4_000_000), 400_000, transform=transform)
    loader.state_dict()  # which takes a sample of the rows, once
    with rl.trace.record(path):
        assert len(list(loader)) == 10
    counts = stage_counts(path)
    assert (counts["order"], counts["fetch"], counts["unpack"]) == (10, 10, 10)
    assert (counts["wait"] >= 10, counts.get("transform", 0)) == (True, 10 if transform else 0)
    (counters,) = query(
        path,
        "select name, count(*) n, max(value) v from counter "
        "join counter_track t on t.id = track_id group by 1",
    )
    assert counters[0::2] == [("bytes", 10, 12e6), ("rows", 10, 4e6)]
    assert counters[1][:2] == ("prefetch depth", 10)


def test_tracing_part_of_a_long_pass(path):
    batches = iter(rl.Loader(numbered(6000), 1))
    next(batches)  # a run is 128 of these batches
    with rl.trace.record(path):
        for _ in range(128 * 20):
            next(batches)
    assert sum(1 for _ in batches) == 6000 - 1 - 128 * 20
    counts = stage_counts(path)
    assert counts["wait"] == 20
    assert 15 <= counts["fetch"] <= 20


def test_memory_is_bounded_and_nothing_is_dropped(path):
    with rl.trace.record(path):
        tracemalloc.start()
        for number in range(30_000):
            with rl.trace.span("step", text=f"{number:200}"):
                pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 6 << 20
    assert stage_counts(path) == {"step": 30_000}


def test_a_killed_process_leaves_a_readable_trace(path):
    code = """
        import time, rowlane as rl
        with rl.trace.span("finished"):
            pass
        with rl.trace.span("cut short"):
            time.sleep(100)
    """
    with subprocess.Popen(python(code), env=os.environ | {"ROWLANE_TRACE": str(path)}) as process:
        while process.poll() is None and not (path.exists() and b"cut short" in path.read_bytes()):
            time.sleep(0.05)
        process.kill()
    assert query(path, "select name, dur < 0 x from slice order by ts") == [
        [("finished", 0), ("cut short", 1)]
    ]


def test_children_and_ranks_get_their_own_files_on_one_timeline(path, tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, sys, rowlane as rl

def step(name):
    with rl.trace.span(name):
        pass

if __name__ == "__main__":
    step(sys.argv[1])
    for start in sys.argv[2:]:
        (child := multiprocessing.get_context(start).Process(target=step, args=[start])).start()
        child.join()
        step("between")
""")
    for rank, arguments in enumerate([["first", "fork", "spawn"], ["second"]]):
        settings = os.environ | {"ROWLANE_TRACE": str(path), "RANK": str(rank)}
        subprocess.run([sys.executable, tmp_path / "job.py", *arguments], env=settings, check=True)
    (spans,) = query(
        path, f"select s.name, pid from {ON_THREADS} join process using (upid) order by ts"
    )
    assert [name for name, _ in spans] == ["first", "fork", "between", "spawn", "between", "second"]
    assert len({pid for _, pid in spans}) == len(list(tmp_path.glob("trace*.pb"))) == 4


def test_recordings_nest_and_a_trace_is_replaced(path, tmp_path):
    for _ in range(2):
        with (
            rl.trace.record(path),
            rl.trace.span("outer"),
            rl.trace.record(tmp_path / "in.pb"),
            rl.trace.span("inner"),
        ):
            pass
    assert stage_counts(path) == {"outer": 1, "inner": 1}
    assert sql((tmp_path / "in.pb").read_bytes(), "select name from slice") == [[{"name": "inner"}]]


def test_a_bad_path_is_refused_before_any_work(tmp_path):
    (tmp_path / "notes").write_text("\nA Paper")
    with refused(OSError, "cannot write a trace to"), rl.trace.record(tmp_path / "no" / "trace.pb"):
        pass
    with refused(FileExistsError, "is not a trace"), rl.trace.record(tmp_path / "notes"):
        pass
    assert (tmp_path / "notes").read_text() == "\nA Paper"


@pytest.mark.parametrize(
    ("name", "message"), [("no/trace.pb", "is ignored"), ("trace.pb", "ends here")]
)
def test_the_job_outlives_its_trace(tmp_path, name, message):
    code = """
        import resource, rowlane as rl
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        for step in range(30_000):
            with rl.trace.span("step", step=step):
                pass
        print(step)
    """
    settings = os.environ | {"ROWLANE_TRACE": str(tmp_path / name)}
    done = subprocess.run(python(code), env=settings, capture_output=True, text=True, check=True)
    assert (json.loads(done.stdout), done.stderr.count(message)) == (29_999, 1)
    if message == "ends here":
        assert query(tmp_path / name, "select count(*) > 0 x from slice") == [[(1,)]]


def test_a_whole_process_is_traced_to_its_end(path):
    code = """
        import time, rowlane as rl
        rl.Queue().submit(time.sleep, 0.5)
    """
    run_python(code, env=os.environ | {"ROWLANE_TRACE": str(path)})
    assert query(path, "select dur >= 5e8 x from slice where name = 'sleep'") == [[(1,)]]
