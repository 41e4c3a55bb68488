"""One file of a table, before anything has read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pyarrow as pa

from rowlane._formats import Format, Reader
from rowlane._sources.folders import Folders


class Member(NamedTuple):
    name: str
    open: Callable[[Format | None], Reader]
    folders: Folders = Folders()
    partition: Mapping[str, pa.Scalar] = {}
    """The columns of which a table's log says that all of this file's rows have one value."""
    is_local: bool = False
    """Whether it is known to open without a request."""
