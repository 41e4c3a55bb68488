"""Shares work out between threads from within a kernel, for work that lasts microseconds.

Where torch is loaded the threads are its own, of OpenMP, which are awake between operators and
would otherwise spin against ours. Elsewhere they are started for the call and joined after it, so
there is no pool for a fork or a second caller to break.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult

from rowlane._compile.addresses import on_stack, stack_words, words_at
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline
from rowlane._compile.operation import I32, I64, Call, operation
from rowlane._compile.records import Record, offset_of
from rowlane._system.threads import VARIABLE, thread_count

Arguments = TypeVar("Arguments")

MOST_THREADS = 64
OPENMP_SHARE = 512 << 10
STARTED_SHARE = 2 << 20
"""The bytes of work that pay for waking one of torch's threads, and for starting one of ours."""
THREADED_WORK = 2 * OPENMP_SHARE

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among a Linux process's flags
_WORD = types.int64
_start_thread = types.ExternalFunction("pthread_create", types.int32(_WORD, _WORD, _WORD, _WORD))
_join_thread = types.ExternalFunction("pthread_join", types.int32(_WORD, _WORD))
_get_variable = types.ExternalFunction("getenv", _WORD(_WORD))
_importer = os.getpid()
_STATE_OPENMP = 2  # the word of a call's state that says whether OpenMP's threads run it


class _OpenMP(Record):
    """The addresses of C functions, and of a name. Unless `launch` is set, none may be used."""

    launch: int
    thread_number: int
    team_size: int
    torch_count: int
    variable: int


_FUNCTIONS = {
    "thread_number": "omp_get_thread_num",
    "team_size": "omp_get_num_threads",
    "torch_count": "torch_get_num_threads",
    "launch": "GOMP_parallel",
}
_variable = ctypes.create_string_buffer(VARIABLE.encode())
_functions = _OpenMP.new(variable=ctypes.addressof(_variable))
OPENMP = _functions.address
"""For `torch_threads`."""

Threads = tuple[int, int]
"""A number of threads, and `OPENMP` if they are torch's, or else 0."""
ALONE: Threads = 1, 0


def threads_for(work: int) -> Threads:
    """The threads for a call that moves `work` bytes."""
    if work < THREADED_WORK:
        return ALONE
    count, torch_count = thread_count(), getattr(sys.modules.get("torch"), "get_num_threads", None)
    # Another number would make OpenMP stop and start threads around every operator.
    return count, _openmp() if torch_count and torch_count() == count else 0


def find_torch_threads() -> None:
    """Lets `torch_threads` give them from now on, if torch is loaded."""
    if hasattr(sys.modules.get("torch"), "get_num_threads"):
        _openmp()


@functools.cache
def _openmp() -> int:
    """Gives 0 after a fork, where OpenMP would wait for threads that were left behind."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC or os.getpid() != _importer:
            return 0
        # A look-up in torch's library also searches those that it links.
        library = Path(sys.modules["torch"].__path__[0], "lib", "libtorch_cpu.so")
        loaded = ctypes.CDLL(str(library), os.RTLD_NOLOAD)
        for field, name in _FUNCTIONS.items():
            setattr(_functions, field, ctypes.cast(loaded[name], ctypes.c_void_p).value)
    except (OSError, AttributeError):
        return 0
    return OPENMP


def _forget_openmp() -> None:
    _functions.launch = 0
    _openmp.cache_clear()


os.register_at_fork(after_in_child=_forget_openmp)


@inline
def torch_threads(openmp: int) -> Threads:
    """As `threads_for`, in a kernel that holds the GIL. The count is 0 if Python must tell."""
    functions, count = _OpenMP(openmp), on_stack((0,))
    if functions.launch == 0 or _get_variable(functions.variable) != 0:
        return 0, 0
    call_program(functions.torch_count, (count,))
    return words_at(count)[0], openmp


@inline
def useful_threads(threads: Threads, work: int) -> int:
    count, openmp = threads
    return max(1, min(count, MOST_THREADS, work // (OPENMP_SHARE if openmp else STARTED_SHARE)))


@inline
def share_of(total: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` nearly equal ranges that cover `range(total)`."""
    return total * part // parts, total * (part + 1) // parts


def _launch(entry: int, state: int, parts: int, threads: Threads) -> None:
    count, openmp = threads
    if openmp and parts > 1:
        words_at(state)[_STATE_OPENMP] = openmp
        call_program(_OpenMP(openmp).launch, (entry, state, count, 0))
        return
    handles, started = stack_words(MOST_THREADS), 0
    for _ in range(min(count, parts, MOST_THREADS) - 1):
        # If the system refuses a thread, the others take its parts.
        started += _start_thread(handles + 8 * started, 0, entry, state) == 0
    call_program(entry, (state,))
    for helper in range(started):
        _join_thread(words_at(handles)[helper], 0)


def in_parts(
    function: Callable[[Arguments, int, int], int],
) -> Callable[[Arguments, int, Threads], int]:
    """Makes `function(given, part, parts)` into a kernel's `function(given, parts, threads)`.

    The results are combined with `or`.
    """

    @operation(lambda given, parts, threads: _WORD(given, _WORD, threads))
    def run(call: Call, given: ir.Value, parts: ir.Value, threads: ir.Value) -> ir.Value:
        context, builder, signature = call
        compiled = context.compile_subroutine(
            builder, function, _WORD(signature.args[0], _WORD, _WORD)
        )
        fields = cgutils.make_anonymous_struct(builder, [I64(0), I64(0), I64(0), parts, given])
        state = cgutils.alloca_once_value(builder, fields)
        entry = _thread_entry(context, builder.module, compiled, state.type)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (entry, state)]
        launch = types.void(_WORD, _WORD, _WORD, signature.args[2])
        context.compile_internal(builder, _launch, launch, [*addresses, parts, threads])
        return builder.load(cgutils.gep_inbounds(builder, state, 0, 1))

    return run


def _thread_entry(
    context: BaseContext, module: ir.Module, compiled: CompileResult, state: ir.Type
) -> ir.Function:
    """The C function that each thread runs, on (next part, result, OpenMP, parts, given)."""
    entry = ir.Function(module, ir.FunctionType(I64, [state]), module.get_unique_name("parts"))
    entry.linkage = "internal"
    start, claim, work, done = (entry.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)
    fields = [cgutils.gep_inbounds(builder, entry.args[0], 0, field) for field in range(5)]
    counter, result, openmp, parts, given = *fields[:2], *map(builder.load, fields[2:])
    counter, step = _turns(builder, openmp, counter)
    builder.branch(claim)

    builder.position_at_end(claim)
    part = builder.atomic_rmw("add", counter, step, "monotonic")
    builder.cbranch(builder.icmp_signed("<", part, parts), work, done)

    builder.position_at_end(work)
    _, outcome = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, [given, part, parts]
    )
    builder.atomic_rmw("or", result, outcome, "monotonic")
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret(I64(0))
    return entry


def _turns(builder: ir.IRBuilder, openmp: ir.Value, shared: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The counter from which a thread takes its parts, and its step.

    Our own threads share one. Each of OpenMP's starts from its number, as in torch's operators, so
    that it finds in its cache what it last worked on, and leaves there what it will next be given.
    """
    own, step = cgutils.alloca_once(builder, I64), cgutils.alloca_once_value(builder, I64(1))
    is_openmp = builder.icmp_signed("!=", openmp, I64(0))
    kind = ir.FunctionType(I32, []).as_pointer().as_pointer()
    with builder.if_then(is_openmp):
        for name, target in ("thread_number", own), ("team_size", step):
            field = builder.inttoptr(builder.add(openmp, I64(offset_of(_OpenMP, name))), kind)
            builder.store(builder.zext(builder.call(builder.load(field), []), I64), target)
    return builder.select(is_openmp, own, shared), builder.load(step)
