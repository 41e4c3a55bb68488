"""Submit and wait, against ThreadPoolExecutor and, if dpctl finds a CPU device, SYCL."""

import sys
from concurrent.futures import ThreadPoolExecutor

import rowlane as rl
from benchmarks.results import duration, ratio
from rowlane._bench.timing import take_turns

COMMANDS, DEPENDENCIES = 2000, 256


def sycl_round_trips():
    """An empty kernel, with and without finished dependencies."""
    try:
        import dpctl
        import dpctl.program

        queue = dpctl.SyclQueue("opencl:cpu")
    except Exception as error:
        print(f"SYCL is left out: {error}", file=sys.stderr)
        return {}
    program = dpctl.program.create_program_from_source(queue, "kernel void nothing() {}")
    kernel = program.get_sycl_kernel("nothing")
    finished = [queue.submit(kernel, [], [1]) for _ in range(DEPENDENCIES)]
    return {
        "sycl": lambda: queue.submit_async(kernel, [], [1]).wait(),
        "sycl_after": lambda: queue.submit_async(kernel, [], [1], dEvents=finished).wait(),
    }


def run(preset):
    with rl.Queue() as queue, ThreadPoolExecutor(1) as executor:
        finished = [queue.submit(int) for _ in range(DEPENDENCIES)]
        assert queue.submit(abs, -3, after=finished).result() == executor.submit(abs, -3).result()
        trips = {
            "rowlane": lambda: queue.submit(int).wait(),
            "rowlane_after": lambda: queue.submit(int, after=finished).wait(),
            "rowlane_on_a_worker": lambda: queue.submit(int).wait(timeout=60),
            "executor": lambda: executor.submit(int).result(),
            **sycl_round_trips(),
        }
        runs = {
            name: lambda trip=trip: [trip() for _ in range(COMMANDS)]
            for name, trip in trips.items()
        }
        seconds = take_turns(runs, preset.rounds)
    for name, times in seconds.items():
        yield duration(f"queue.{name}", [time / COMMANDS for time in times], "us")
    pairs = [
        ("rowlane", "executor"),
        ("rowlane_after", "executor"),
        ("rowlane_on_a_worker", "executor"),
    ]
    for ours, peer in [*pairs, ("rowlane", "sycl"), ("rowlane_after", "sycl_after")]:
        if peer in seconds:
            yield ratio(f"queue.{ours}.against_{peer}", seconds[peer], seconds[ours])
