"""NIXL's Python API over rowlane's own transfers. Both ends must use it."""

from rowlane.nixl import _api, _bindings, _utils, logging  # noqa: F401
from rowlane.nixl._api import *  # noqa: F403
from rowlane.nixl._bindings import *  # noqa: F403

__all__ = sorted({*_api.__all__, *_bindings.__all__})
