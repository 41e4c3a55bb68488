"""A run as JSON, and a folder of them."""

import dataclasses
import datetime
import json
import math
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks.results import Result

VERSION = 1
PACKAGES = ("numba", "llvmlite", "numpy", "pyarrow", "polars", "torch", "vortex-data")


class GateError(Exception):
    """The gate cannot give a verdict."""


@dataclasses.dataclass(frozen=True)
class Run:
    time: datetime.datetime
    commit: str
    machine: str
    preset: str
    versions: dict[str, str]
    results: dict[str, Result]

    @classmethod
    def here(cls, preset: str, results: list[Result]) -> "Run":
        versions = {"python": platform.python_version()}
        versions |= {
            one.name: one.version for one in metadata.distributions() if one.name in PACKAGES
        }
        now = datetime.datetime.now(datetime.UTC)
        return cls(now, _commit(), _machine(), preset, versions, {one.name: one for one in results})

    def save(self, path: Path) -> None:
        fields = {"version": VERSION, **dataclasses.asdict(self), "time": self.time.isoformat()}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(fields, indent=1) + "\n")
            draft.replace(path)
        except OSError as error:
            raise GateError(f"cannot save the run as {str(path)!r}: {error.strerror}") from error

    def add_to(self, history: Path) -> None:
        self.save(history / f"{self.time:%Y%m%d-%H%M%S-%f}.json")

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] != VERSION:
                raise ValueError(f"it has version {fields['version']!r}, not {VERSION}")
            results = {name: Result(**one) for name, one in fields["results"].items()}
            for result in results.values():
                if not all(
                    math.isfinite(one) and one >= 0 for one in (result.value, *result.samples)
                ):
                    raise ValueError(f"{result.name} is not a measurement")
            time = datetime.datetime.fromisoformat(fields["time"]).astimezone(datetime.UTC)
            labels = (str(fields[name]) for name in ("commit", "machine", "preset"))
            return cls(time, *labels, dict(fields["versions"]), results)
        except OSError as error:
            raise GateError(f"cannot read {str(path)!r}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise GateError(f"{str(path)!r} is damaged: {error!r}. Delete it.") from error


def load_history(folder: Path) -> list[Run]:
    """Oldest first. A folder that does not exist yet is an empty history."""
    if folder.exists() and not folder.is_dir():
        raise GateError(f"the history {str(folder)!r} must be a folder of runs")
    return sorted(map(Run.load, folder.glob("*.json")), key=lambda run: run.time)


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    described = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    return described.stdout.strip() or "unknown"


def _machine() -> str:
    import llvmlite.binding as llvm

    cpu = f"{platform.machine()} {llvm.get_host_cpu_name()}"
    return f"{platform.system()} {cpu}, {os.cpu_count()} cores"
