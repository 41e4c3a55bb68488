"""Descriptor lists from what NIXL's clients pass. What it calls malformed gives None."""

from __future__ import annotations

import logging
import operator
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from rowlane._errors import ArgumentTypeError, RowIndexError
from rowlane._system.memory import Array
from rowlane._torch.tensors import is_tensor
from rowlane._types import Tensor
from rowlane.nixl._constants import DRAM_SEG, MEMORY_TYPES, VRAM_SEG
from rowlane.nixl._exceptions import look_up
from rowlane.nixl._lists import Row, nixlRegDList, nixlXferDList

Descs: TypeAlias = "nixlXferDList | nixlRegDList | Sequence[Row | Tensor] | Array | Tensor"
List = TypeVar("List", nixlXferDList, nixlRegDList)


def to_list(kind: type[List], descs: object, mem_type: str | None) -> List | None:
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, nixlXferDList | nixlRegDList):
        return kind._sharing(descs)
    if is_tensor(descs):
        return _of_tensors(kind, [descs])
    if not isinstance(descs, list | tuple | np.ndarray):
        raise ArgumentTypeError(
            f"descriptors are a list, an array or a tensor, not {type(descs).__name__}"
        )
    if isinstance(descs, np.ndarray) and (descs.ndim != 2 or descs.shape[1] not in (3, 5)):
        fault = f"an array of them has the shape N x 3 or N x 5, not {descs.shape}"
    elif not len(descs):
        raise RowIndexError("the list of descriptors is empty")
    elif is_tensor(descs[0]):
        return _of_tensors(kind, list(descs))
    elif not isinstance(descs, np.ndarray) and not (
        isinstance(descs[0], tuple) and len(descs[0]) == kind._width
    ):
        fault = f"each is a tuple of {kind._width}, not {descs[0]!r:.80}"
    elif mem_type is None:
        fault = "they need a mem_type, unless they are tensors"
    else:
        rows = list(descs) if isinstance(descs, tuple) else descs
        return kind(look_up("memory type", MEMORY_TYPES, mem_type), rows)
    _report(fault)
    return None


def required(kind: type[List], descs: object, role: str) -> List:
    if not isinstance(descs, kind):
        given = "malformed descriptors" if descs is None else type(descs).__name__
        raise ArgumentTypeError(f"{role} must be a {kind.__name__}, not {given}")
    return descs


def _of_tensors(kind: type[List], tensors: list[Tensor]) -> List | None:
    def each(method: str) -> list[int]:
        return list(map(operator.methodcaller(method), tensors))

    if not all(map(is_tensor, tensors)):
        raise ArgumentTypeError("a list that begins with a tensor must hold only tensors")
    if len(set(map(operator.attrgetter("device"), tensors))) > 1 or not all(each("is_contiguous")):
        _report("tensors must be contiguous, and on one device")
        return None
    table = np.full((len(tensors), 3), max(tensors[0].get_device(), 0))
    table[:, 0], table[:, 1] = each("data_ptr"), list(map(operator.attrgetter("nbytes"), tensors))
    descs = kind(DRAM_SEG if tensors[0].is_cpu else VRAM_SEG, table)
    descs._tensors = tensors
    return descs


def _report(fault: str) -> None:
    logging.getLogger("rowlane").error("rowlane: malformed descriptors: %s", fault)
