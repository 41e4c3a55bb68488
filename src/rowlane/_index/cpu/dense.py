"""The shortcut's kernels, which take arrays and tensors as Python objects.

Each makes sure that they are contiguous, of one type, of matching shapes and apart in memory, and
then runs the same code as the long way. Otherwise, or at a bad index, it declines.
"""

from __future__ import annotations

from rowlane._compile import cpython
from rowlane._compile.addresses import stack_words, words_at
from rowlane._compile.cpython import address_of, bytes_start, new_integer
from rowlane._compile.intrinsics import call_program
from rowlane._compile.kernel import inline
from rowlane._compile.native import NativeFunction
from rowlane._compile.records import Record
from rowlane._index.cpu.adding import BAD_INDEX, Terms, add_rows
from rowlane._index.cpu.copying import TEAM_SHARE, copy_rows, work_of
from rowlane._index.cpu.indices import IndexList, are_in_range, check_parts
from rowlane._index.cpu.layout import Layout
from rowlane._index.cpu.loops import LONGEST_FIXED, fixed_size
from rowlane._system.fork_join import ALONE, THREADED_WORK, Threads, torch_threads, useful_threads
from rowlane._torch.objects import (
    SIGNED,
    UNKNOWN,
    DenseView,
    count_write,
    dense,
    is_known_tensor,
    is_special,
    may_be_intercepted,
    new_like,
)

DONE, DECLINED = 0, -1
"""A kernel that has NO_THREADS may instead give how much work there is, to be called again."""
NO_THREADS = 0
FROM_END, CALLERS_OUT = 1, 2
"""Options. An `out` that is the caller's has its indices checked first, and its write counted."""
RECYCLED_BYTES = 8 << 20
"""For less, malloc usually has a warm block at hand, and finding one of ours takes too long."""
MAX_RANK = 32
ADD_LOOPS = UNKNOWN, 33, LONGEST_FIXED + 1
"""The shape of `add`'s loops: by family, item size and row size. `copy`'s go by row size alone."""
BRIEF_WORK = 64 << 10
"""Less is done with the GIL held: getting it back from a busy thread takes far longer."""


class Settings(Record):
    """A kernel's context is a `bytes` of these words."""

    known: int
    none: int
    loops: int
    options: int
    threads: int
    openmp: int


@NativeFunction
def add(context: int, arguments: int, count: int) -> int:
    """Of (table, indices, values)."""
    given = words_at(arguments)
    return _integer(_add(Settings(bytes_start(context)), given[0], given[1], given[2]))


@NativeFunction
def copy(context: int, arguments: int, count: int) -> int:
    """Of (table, indices, out or None). Once it is done, it gives the result."""
    given = words_at(arguments)
    return _copy(Settings(bytes_start(context)), given[0], given[1], given[2])


@inline
def _add(settings: Settings, table: int, indices: int, values: int) -> int:
    known = settings.known
    if _is_any_special((table, indices, values), known):
        return DECLINED
    target, listed = dense(table, known), dense(indices, known)
    batch, shape = dense(values, known), stack_words(MAX_RANK)
    rank = _batch_shape(target, listed, shape)
    if not (rank and _is_like(batch, target, rank, shape) and _can_write(target, listed, batch)):
        return DECLINED
    layout, rows = _describe(target, listed, batch.start, FROM_END)
    loop = _loop(settings.loops, target.family * ADD_LOOPS[1] + target.item_size, layout.size)
    if loop == 0:
        return DECLINED
    work = work_of(rows.length, layout.size, 1)
    threads = _threads(settings, work) if work >= THREADED_WORK else ALONE
    if threads[0] == NO_THREADS:
        return work
    thread = cpython.release_gil() if work > BRIEF_WORK else 0
    strategy = add_rows(Terms(loop, target.item_size, 0, 0), layout, rows, threads)
    if thread:
        cpython.acquire_gil(thread)
    if strategy == BAD_INDEX:
        return DECLINED
    count_write(table, known)
    return DONE


@inline
def _copy(settings: Settings, table: int, indices: int, out: int) -> int:
    known, is_new = settings.known, out == settings.none
    if _is_any_special((table, indices, out), known):
        return _integer(DECLINED)
    source, listed, shape = dense(table, known), dense(indices, known), stack_words(MAX_RANK)
    rank = _batch_shape(source, listed, shape)
    if rank == 0:
        return _integer(DECLINED)
    size, count = source.size // words_at(source.shape)[0], listed.size // listed.item_size
    loop, work = _loop(settings.loops, 0, size), work_of(count, size, 1)
    if loop == 0:
        return _integer(DECLINED)
    threads = _threads(settings, work) if work >= 2 * TEAM_SHARE else ALONE
    if threads[0] == NO_THREADS or (is_new and count * size >= RECYCLED_BYTES):
        return _integer(work)
    if is_new:
        out, start = new_like(table, source, rank, shape, known)
    else:
        batch = dense(out, known)
        is_usable = _is_like(batch, source, rank, shape) and _can_write(batch, source, listed)
        start = batch.start if is_usable else 0
    if start == 0:
        return _integer(DECLINED)
    if not is_new:
        cpython.add_reference(out)

    is_callers = settings.options & CALLERS_OUT != 0 and not is_new
    layout, rows = _describe(source, listed, start, settings.options)
    thread = cpython.release_gil() if work > BRIEF_WORK else 0
    is_bad = is_callers and not _are_good(rows, threads)
    is_bad = is_bad or not _copies(loop, layout, rows, threads)
    if thread:
        cpython.acquire_gil(thread)
    if is_bad:
        cpython.drop_reference(out)
        return _integer(DECLINED)
    if is_callers:
        count_write(out, known)
    return out


@inline
def _integer(value: int) -> int:
    return address_of(new_integer(value))


@inline
def _is_any_special(operands: tuple[int, int, int], known: int) -> bool:
    has_tensor = False
    for operand in operands:
        if is_special(operand, known):
            return True
        has_tensor |= is_known_tensor(operand, known)
    return has_tensor and may_be_intercepted(known)


@inline
def _threads(settings: Settings, work: int) -> Threads:
    """NO_THREADS of them, if Python must choose and that is worth its time."""
    if settings.threads != NO_THREADS:
        return settings.threads, settings.openmp
    threads = torch_threads(settings.openmp)
    return ALONE if threads[0] == NO_THREADS and work < THREADED_WORK else threads


@inline
def _are_good(rows: IndexList, threads: Threads) -> bool:
    if rows.length * rows.item_size < THREADED_WORK:
        return are_in_range(rows)
    return check_parts(rows, useful_threads(threads, rows.length * rows.item_size), threads) == 0


@inline
def _copies(loop: int, layout: Layout, rows: IndexList, threads: Threads) -> bool:
    is_small = threads[0] == 1 and rows.length * layout.size < THREADED_WORK
    if is_small and rows.item_size == 8:  # planning would take a tenth of a small call
        source, size = (layout.table, layout.size, rows.rows, rows.start, rows.length), layout.size
        if call_program(loop, (*source, layout.batch, size, size, 0)) == 0:
            return True
    return copy_rows(loop, layout, rows, threads) == 0


@inline
def _loop(loops: int, kind: int, size: int) -> int:
    """The address of a loop, or 0 if it has not been compiled yet."""
    return words_at(loops)[kind * ADD_LOOPS[2] + fixed_size(size)]


@inline
def _batch_shape(table: DenseView, indices: DenseView, shape: int) -> int:
    """Writes the shape of `table[indices]` and gives its rank, or 0 if these two will not do."""
    rank = indices.rank + table.rank - 1
    if min(table.size, table.rank, indices.size, indices.rank) == 0 or rank > MAX_RANK:
        return 0
    if indices.family != SIGNED or indices.item_size < 4:
        return 0
    for axis in range(indices.rank):
        words_at(shape)[axis] = words_at(indices.shape)[axis]
    for axis in range(1, table.rank):
        words_at(shape)[indices.rank + axis - 1] = words_at(table.shape)[axis]
    return rank


@inline
def _is_like(batch: DenseView, table: DenseView, rank: int, shape: int) -> bool:
    if batch.size == 0 or batch.rank != rank:
        return False
    is_alike = batch.family == table.family and batch.item_size == table.item_size
    for axis in range(rank):
        is_alike &= words_at(batch.shape)[axis] == words_at(shape)[axis]
    return is_alike


@inline
def _can_write(target: DenseView, first: DenseView, second: DenseView) -> bool:
    is_apart = target.is_writable != 0
    for source in first, second:
        end = min(source.start + source.size, target.start + target.size)
        is_apart &= max(source.start, target.start) >= end
    return is_apart


@inline
def _describe(
    table: DenseView, indices: DenseView, batch: int, options: int
) -> tuple[Layout, IndexList]:
    rows, count = words_at(table.shape)[0], indices.size // indices.item_size
    size, wrap = table.size // rows, rows if options & FROM_END else 0
    layout = Layout(table.start, size, batch, size, size, 1, 0, 0)
    return layout, IndexList(indices.start, count, indices.item_size, rows, wrap)
