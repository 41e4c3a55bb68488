"""Every public name has a docstring that names its arguments, and an example that runs."""

import doctest
import enum
import inspect
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import rowlane as rl
import rowlane.nixl

NEVER_MADE_BY_CALLERS = {"Dataset", "Event", "Peer", "Rows"}
NEVER_MADE_BY_CALLERS |= {"nixl.nixl_prepped_dlist_handle", "nixl.nixl_xfer_handle"}
NEVER_MADE_BY_CALLERS |= {"nixl.nixlXferTelemetry"}


def public_names():
    for module in rl, rl.nn, rl.trace, rl.distributed, rowlane.nixl:
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}".partition(".")[2]
            if callable(thing) and thing.__module__.startswith("rowlane"):
                yield path, thing, None
                yield from members(path, thing) if isinstance(thing, type) else ()


def members(path, owner):
    """The methods and properties that rowlane defines, and not those that it inherits."""
    ours = [vars(base) for base in owner.__mro__ if base.__module__.startswith("rowlane")]
    for name in sorted({name for names in ours for name in names if not name.startswith("_")}):
        member = getattr(owner, name)
        is_field = name in getattr(owner, "_fields", ()) or inspect.ismemberdescriptor(member)
        if not is_field and (callable(member) or hasattr(member, "__get__")):
            yield f"{path}.{name}", member, owner


def cases(is_wanted=lambda path, thing: True):
    return [
        pytest.param(path, thing, owner, id=path)
        for path, thing, owner in public_names()
        if is_wanted(path, thing)
    ]


def arguments(path, thing):
    if isinstance(thing, type):
        has_torchs = getattr(thing.__init__, "__module__", "").startswith("torch")
        if has_torchs or path in NEVER_MADE_BY_CALLERS or issubclass(thing, enum.Enum | Exception):
            return []
    names = inspect.signature(thing).parameters if callable(thing) else ()
    return [name for name in names if name != "self" and not name.startswith("_")]


def needs_an_example(path, thing):
    """NIXL's API is not ours to teach, so there only what callers construct has one."""
    return not path.startswith("nixl.") or (isinstance(thing, type) and arguments(path, thing))


@pytest.mark.parametrize(("path", "thing", "owner"), cases())
def test_the_docstring_describes_each_argument(path, thing, owner):
    assert thing.__doc__
    if not needs_an_example(path, thing):
        named = {*re.findall(r"`(\w+)`", thing.__doc__), "backends"}  # the class describes that
        assert thing.__doc__ == "Not supported." or set(arguments(path, thing)) <= named
        return
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.getdoc(thing), re.MULTILINE)
    described = re.findall(r"^    \**(\w+):", section[1], re.MULTILINE) if section else []
    assert described == arguments(path, thing)


@pytest.mark.parametrize(("path", "thing", "owner"), cases(needs_an_example))
def test_the_example_runs(path, thing, owner, tmp_path, monkeypatch):
    """That of a member continues that of its class."""
    monkeypatch.chdir(tmp_path)
    assert re.search(r"^Example:\n    >>> ", inspect.getdoc(thing), re.MULTILINE)
    text = "\n\n".join(inspect.getdoc(one) for one in (owner, thing) if one is not None)
    names = {"np": np, "pa": pa, "pc": pc, "rl": rl, "nixl": rowlane.nixl}
    test = doctest.DocTestParser().get_doctest(text, names, path, None, None)
    report = []
    try:
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        runner.run(test, out=report.append, clear_globs=False)
    finally:
        for value in test.globs.values():
            if isinstance(value, rl.Agent | rl.Queue):
                value.close()
        test.globs.clear()
    assert not report, "".join(report)
