"""Starts ranks as torchrun does, but forked from a process that has imported torch already.

Unlike torchrun it leaves the other ranks alone when one fails, so what they do then can be seen.
"""

import atexit
import contextlib
import importlib
import operator
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent


class Outcome(NamedTuple):
    status: int
    result: Any
    output: str


class Launcher(contextlib.AbstractContextManager):
    """Runs the functions of `module`, a job at a time. Its `prepare()` runs before any fork."""

    def __init__(self, module: str) -> None:
        self._pipe, theirs = Pipe()
        self._folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-m", __name__, module, str(theirs.fileno())]
        # As under torchrun. A thread pool would not survive the fork either.
        threads = {"OMP_NUM_THREADS": "1", "ROWLANE_THREADS": "1"}
        paths = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
        settings = os.environ | threads | {"PYTHONPATH": paths}
        self._server = subprocess.Popen(command, env=settings, pass_fds=[theirs.fileno()])
        theirs.close()

    def __exit__(self, *details) -> None:
        self._pipe.close()
        self._server.wait()
        self._folder.cleanup()

    @contextlib.contextmanager
    def job(self, function: str, size: int, *arguments, hosts=None):
        """Yields the job. With `hosts`, one for each rank, the rendezvous is on the first."""
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        settings = {name: value for name, value in os.environ.items() if "ROWLANE" in name}
        self._pipe.send((function, size, arguments, hosts, settings, folder, _free_port()))
        job = Job(self._pipe, self._pipe.recv(), folder)
        try:
            yield job
        finally:
            for rank in range(size):
                job.signal(rank, signal.SIGKILL)
            job.outcomes()

    def run(self, function: str, size: int, *arguments, hosts=None, timeout=200) -> list:
        """Each rank's result. All must succeed."""
        with self.job(function, size, *arguments, hosts=hosts) as job:
            outcomes = job.outcomes(timeout=timeout)
        assert not any(one.status for one in outcomes), "\n".join(one.output for one in outcomes)
        return [one.result for one in outcomes]


class Job:
    def __init__(self, pipe: Connection, processes: list[int], folder: Path) -> None:
        self._pipe, self._processes, self._folder = pipe, processes, folder
        self._statuses: dict[int, int] = {}

    def signal(self, rank: int, number: int) -> None:
        while self._pipe.poll():
            self._statuses.update([self._pipe.recv()])
        if rank not in self._statuses:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._processes[rank], number)

    def output(self, rank: int) -> str:
        return (self._folder / f"{rank}.txt").read_text()

    def outcomes(self, ranks=None, timeout=200) -> list[Outcome]:
        """Waits for these ranks to end, or for all."""
        ranks = range(len(self._processes)) if ranks is None else ranks
        deadline = time.monotonic() + timeout
        while late := [rank for rank in ranks if rank not in self._statuses]:
            if not self._pipe.poll(deadline - time.monotonic()):
                outputs = "\n".join(map(self.output, range(len(self._processes))))
                raise TimeoutError(f"the ranks {late} hang:\n{outputs}")
            self._statuses.update([self._pipe.recv()])
        return [
            Outcome(self._statuses[rank], self._result(rank), self.output(rank)) for rank in ranks
        ]

    def _result(self, rank: int) -> Any:
        path = self._folder / f"{rank}.pickle"
        return pickle.loads(path.read_bytes()) if path.exists() else None


def join_group() -> int:
    """On a rank: joins a gloo group of all ranks, and returns this one's number."""
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=size)
    return rank


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _serve(module, pipe: Connection) -> None:
    """A rank's exception rises out of this, and ends it as it would end any program."""
    while True:
        try:
            function, size, arguments, hosts, settings, folder, port = pipe.recv()
        except EOFError:
            os._exit(0)
        processes = []
        for rank in range(size):
            output = os.open(folder / f"{rank}.txt", os.O_WRONLY | os.O_CREAT)
            if (process := os.fork()) == 0:
                pipe.close()
                for stream in sys.stdout, sys.stderr:
                    os.dup2(output, stream.fileno())
                    stream.reconfigure(line_buffering=True)
                os.environ.update(settings)
                _take_place(rank, size, hosts, folder, port)
                result = operator.attrgetter(function)(module)(*arguments)
                (folder / f"{rank}.draft").write_bytes(pickle.dumps(result))
                (folder / f"{rank}.draft").rename(folder / f"{rank}.pickle")
                # Once the exit handlers have run, taking torch apart would only cost time.
                atexit._run_exitfuncs()
                os._exit(0)
            os.close(output)
            processes.append(process)
        pipe.send(processes)
        for _ in processes:
            process, status = os.wait()
            pipe.send((processes.index(process), os.waitstatus_to_exitcode(status)))


def _take_place(rank: int, size: int, hosts, folder: Path, port: int) -> None:
    address, interface, rendezvous = "127.0.0.1", "lo", f"file://{folder}/rendezvous"
    if hosts is not None:
        hosts[rank].enter()
        address, interface, rendezvous = hosts[0].address, hosts[rank].interface, "env://"
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(number) for name, number in numbers.items()})
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=interface)
    os.environ.update(RENDEZVOUS=rendezvous, GROUP_RANK="0", TORCHELASTIC_RUN_ID=folder.name)


if __name__ == "__main__":
    jobs = importlib.import_module(sys.argv[1])
    jobs.prepare()
    _serve(jobs, Connection(int(sys.argv[2])))
