"""The `rowlane` command."""

from __future__ import annotations

import sys

from rowlane._cli.commands import app
from rowlane._cli.display import printable
from rowlane._errors import Error


def main() -> None:
    try:
        app(prog_name="rowlane")
    except Error as error:
        sys.exit(f"error: {printable(error)}")
