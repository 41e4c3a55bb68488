"""The process of one part: python -m benchmarks.gpu.measure NAME MODULE:FUNCTION SIZE"""

import faulthandler
import os
import pkgutil
import signal
import sys

from benchmarks.gpu import journal
from benchmarks.gpu.figures import NotMeasuredError
from benchmarks.gpu.sizes import SIZES


def measure(name: str, function: str, size: str) -> None:
    """The function yields figures, having checked the values. Each replaces any of its name."""

    def add(**entry) -> None:
        print(*entry.values(), sep="  ")
        if path := os.environ.get(journal.VARIABLE):
            journal.add(path, name, **entry)

    try:
        for figure in pkgutil.resolve_name(f"benchmarks.gpu.{function}")(SIZES[size]):
            add(**figure._asdict())
    except NotMeasuredError as error:
        add(reason=str(error))
    except Exception as error:
        add(reason=f"{type(error).__name__}: {error}".partition("\n")[0][:200])
        raise


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # shows where the time ran out
    measure(*sys.argv[1:])
