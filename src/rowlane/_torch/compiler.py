"""Keeps `torch.compile` out of our functions, without importing it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Given = ParamSpec("Given")
Result = TypeVar("Result")


def outside_compiler(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """The function runs between compiled graphs. Traced, its NumPy calls would become torch's."""
    disabled: list[Callable[Given, Result]] = []

    @functools.wraps(function)
    def run(*arguments: Given.args, **options: Given.kwargs) -> Result:
        if not disabled:
            if "torch._dynamo" not in sys.modules:  # which takes seconds to import
                return function(*arguments, **options)
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*arguments, **options)

    return run
