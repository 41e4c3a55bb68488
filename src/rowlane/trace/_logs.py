"""Log records as marks. A trace holds no more of one than a handler has printed.

`Handler.format` is wrapped, since it comes after every filter and formatter that might redact. A
handler of our own would miss those, and would change where the other records go.
"""

from __future__ import annotations

import logging
import logging.handlers
import numbers
import weakref
from collections.abc import Callable

from rowlane.trace._events import snapshot, text


def watch_logs(mark: Callable[[str, dict[str, object]], None]) -> Callable[[], None]:
    """Calls `mark(name, arguments)` for each record that is printed. Returns how to stop."""
    plain_format, seen = logging.Handler.format, weakref.WeakSet[logging.LogRecord]()

    def format_and_mark(self: logging.Handler, record: logging.LogRecord) -> str:
        printed = plain_format(self, record)
        # A QueueHandler only passes it on, to handlers that may still redact it.
        if record not in seen and not isinstance(self, logging.handlers.QueueHandler):
            seen.add(record)
            details: dict[str, object] = {"level": record.levelname, "logger": record.name}
            is_whole = _is_shown_whole(record, printed)
            if is_whole and record.args:
                details["args"] = snapshot(record.args)
            mark(text(record.msg if is_whole else printed), details)
        return printed

    def stop() -> None:
        logging.Handler.format = plain_format  # type: ignore[method-assign]

    logging.Handler.format = format_and_mark  # type: ignore[method-assign]
    return stop


def _is_shown_whole(record: logging.LogRecord, printed: str) -> bool:
    message = getattr(record, "message", None)  # a Formatter leaves it there
    if message is None or message not in printed or not isinstance(record.args, tuple | None):
        return False
    return all(
        isinstance(one, numbers.Number) or str(snapshot(one)) in printed
        for one in record.args or ()
    )
