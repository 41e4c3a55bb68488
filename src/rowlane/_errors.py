"""The exception tree. Callers catch `rl.Error`, or the builtin that they would expect."""

from __future__ import annotations

import concurrent.futures
import contextlib
import difflib
import numbers
from collections.abc import Iterable, Iterator

from rowlane._secrets import redacted, shown, without_secrets_of


class Error(Exception):
    """The base of every error that rowlane raises. Each is also the builtin that you would expect.

    Example:
        >>> try:
        ...     rl.open("no such file")
        ... except rl.Error as error:
        ...     print(isinstance(error, FileNotFoundError))
        True
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in args))


class ArgumentError(Error, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(Error, TypeError, ValueError):
    """An argument is of the wrong kind."""


class DataError(Error, ValueError):
    """The data cannot be given in the form that was asked for."""


class UnknownNameError(Error, KeyError, ValueError):
    """There is no column or feature of this name."""

    __str__ = Exception.__str__  # KeyError would quote the message


class RowIndexError(Error, IndexError):
    """An index names no row."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file."""


class ExistingFileError(FileError, FileExistsError):
    """Writing would destroy a file that is not ours."""


class FormatError(FileError, ValueError):
    """A file is damaged, foreign or from a later release."""


class NoMemoryError(Error, MemoryError):
    """A result does not fit in memory."""


class DeviceError(Error, RuntimeError, ValueError):
    """A device is unknown or absent."""


class MissingPackageError(Error, ImportError):
    """An optional package is needed and not installed."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait ran out of time."""


class CancelledError(Error, concurrent.futures.CancelledError):
    """A command will never run."""


class AccessError(Error, PermissionError):
    """A secret is wrong, or a region may not be written."""


class BusyError(Error, BlockingIOError):
    """An agent is at one of its limits, and may have room later."""


class NetworkError(Error, OSError):
    """An address cannot be listened on, or a transport cannot be set up."""


class PeerLostError(NetworkError, ConnectionError):
    """A peer is dead or out of reach."""


class PeerTimeoutError(PeerLostError, TimeoutError):
    """A peer has been silent for too long."""


class ProtocolError(PeerLostError, ValueError):
    """A message is malformed or too large, which ends its connection."""


def file_error(action: str, path: object, cause: OSError, remedy: str = "") -> FileError:
    """Words a failure of the operating system, and keeps its `errno`."""
    kind = MissingFileError if isinstance(cause, FileNotFoundError) else FileError
    error = kind(
        f"cannot {action} {shown(str(path))!r}: {cause.strerror or cause}. {remedy}".strip()
    )
    error.errno = cause.errno
    return error


@contextlib.contextmanager
def hiding_secrets(location: str) -> Iterator[None]:
    """Errors leave the block with no part of a URL's secrets, and without their causes."""
    try:
        yield
    except Exception as error:
        if (place := shown(location)) == location:
            raise
        words = str(error) if isinstance(error, Error) else f"cannot read {place!r}: {error!r}"
        safe = error if isinstance(error, Error) else FileError()
        safe.args = (without_secrets_of(location, words),)
        try:
            raise safe from None
        finally:
            safe.__context__ = None


def unknown_name(kind: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """The error for a misspelt name, with the likeliest correction."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if close := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        hint = f"Did you mean {by_folded[close[0]]!r}?"
    else:
        hint = f"Choose from {names[:20]}{' and more' if len(names) > 20 else ''}."
    return UnknownNameError(f"there is no {kind} {name!r}. {hint}")


def whole_number(name: str, value: object, low: int, high: int = 2**63 - 1) -> int:
    """Checks an integer argument against inclusive bounds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    number = int(value)
    if not low <= number <= high:
        bound = f"at least {low}" if number < low else f"at most {high}"
        raise ArgumentError(f"{name} must be {bound}, not {number}")
    return number
