"""A lock that Ctrl-C cannot leave locked. The thread that holds it may take it again."""

import _thread
import contextlib
import sys


class Lock(_thread.RLock):  # type: ignore[misc]
    def is_held(self) -> bool:
        """By this thread, as when a garbage collection runs within the block."""
        return self._is_owned()  # type: ignore[attr-defined]

    if sys.version_info >= (3, 14):
        # There, a signal's handler can run between a built-in `__enter__` and its block. It cannot
        # after one that is written in Python. `__exit__` stays built in, or it could run before it.
        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the wait for it was interrupted
                    self.release()
                raise
