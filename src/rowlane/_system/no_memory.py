"""Words a lack of memory for the caller, wherever below a call it shows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from rowlane._errors import NoMemoryError

Function = TypeVar("Function", bound=Callable[..., object])


def if_no_memory(remedy: str) -> Callable[[Function], Function]:
    """A decorator that makes any `MemoryError` ours, and adds what to pass instead."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def worded(*arguments: object, **options: object) -> object:
            try:
                return function(*arguments, **options)
            except MemoryError as error:
                cause = (error.__cause__ if isinstance(error, NoMemoryError) else None) or error
                raise NoMemoryError(f"out of memory: {cause}. {remedy}") from cause

        return cast(Function, worded)

    return decorate
