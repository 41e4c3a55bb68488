"""NIXL's exceptions, whose names its clients match. Each is also an `rl.Error`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from rowlane import _errors as errors
from rowlane._errors import Error

Value = TypeVar("Value")


class nixlNotPostedError(Error, RuntimeError):
    """The transfer has not been started."""


class nixlInvalidParamError(Error, ValueError):
    """An index, length, handle or address cannot work."""


class nixlBackendError(Error, OSError):
    """A file or socket has failed."""


class nixlNotFoundError(Error, LookupError):
    """An agent or backend is unknown, or a range is not registered."""


class nixlMismatchError(Error, ValueError):
    """These bytes are not rowlane's metadata or descriptors."""


class nixlNotAllowedError(Error, PermissionError):
    """The memory is read-only, or the name belongs to another agent."""


class nixlRepostActiveError(Error, RuntimeError):
    """The transfer is still under way."""


class nixlUnknownError(Error, RuntimeError):
    """Never raised here. It exists for the clients that name it."""


class nixlNotSupportedError(Error, NotImplementedError):
    """rowlane does not have this part of NIXL."""


class nixlRemoteDisconnectError(Error, ConnectionError):
    """The remote agent is dead, silent or out of reach."""


class nixlCancelledError(Error, RuntimeError):
    """The transfer was stopped."""


class nixlNoTelemetryError(Error, RuntimeError):
    """The agent does not capture telemetry."""


class CastError(errors.ArgumentTypeError, RuntimeError):
    """A value is of the wrong kind, for which NIXL's bindings raise RuntimeError."""


_EQUIVALENTS: dict[type, type[Error]] = {
    errors.PeerLostError: nixlRemoteDisconnectError,
    errors.RowIndexError: nixlNotFoundError,
    errors.UnknownNameError: nixlNotFoundError,
    errors.AccessError: nixlNotAllowedError,
    errors.CancelledError: nixlCancelledError,
    errors.ArgumentError: nixlInvalidParamError,
    errors.DeviceError: nixlNotSupportedError,
}


def translated(error: Error) -> Error:
    """NIXL's name for a failure of the engine."""
    kinds = (_EQUIVALENTS[kind] for kind in type(error).__mro__ if kind in _EQUIVALENTS)
    return next(kinds, nixlBackendError)(str(error))


def look_up(kind: str, table: Mapping[str, Value], name: object) -> Value:
    if not isinstance(name, str) or name not in table:
        raise errors.unknown_name(kind, name, table)
    return table[name]
