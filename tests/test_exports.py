import types

import pytest
from support import numbered, run_python

import rowlane as rl

NAMES = """Agent Budget
Dataset Descriptors Error Event Features Loader Peer Queue Ragged Rows binary
bucket clip column concat csv gather hashed log1p mix open open_packed ragged row_index scatter_add
stack standardize text time trace valid vocab zip"""


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_only_the_documented_names_are_exported():
    assert public(rl) - {"nn", "nixl", "distributed"} == set(rl.__all__) == set(NAMES.split())


@pytest.mark.parametrize(
    ("make", "members"),
    [
        (
            lambda: rl.open({"a": [1]}),
            "filter fit in_place map_batches pack read scan schema split take to_arrow",
        ),
        (
            lambda: numbered(1),
            "close features find groups join lengths nbytes padded select sequences split subset "
            "take to windows",
        ),
        (
            lambda: rl.Loader(numbered(1), 1),
            "batch_sampler collate_fn dataset load_state_dict prefetch_factor sampler set_epoch "
            "state_dict stats",
        ),
        (lambda: numbered(1).features, "describe encode extend get items keys load save values"),
        (lambda: rl.trace, "record span"),
        (lambda: rl.distributed, "pack"),
        (rl.Queue, "close submit"),
        (lambda: rl.Event, "cancel done result wait"),
    ],
)
def test_objects_show_only_the_documented_members(make, members):
    assert public(make()) == set(members.split())


def test_every_export_is_what_an_editor_can_describe():
    exports = [getattr(rl, name) for name in rl.__all__]
    assert all(isinstance(one, type | types.ModuleType | types.FunctionType) for one in exports)


def test_the_main_job_imports_no_optional_or_slow_package(tmp_path):
    code = """
        import sys
        import numpy as np, pyarrow.parquet as pq, rowlane as rl
        if sys.argv[2] == "write":
            pq.write_table(rl.open({"a": np.arange(9)}).to_arrow(), sys.argv[1])
        next(iter(rl.Loader(rl.open(sys.argv[1]).pack(["a"]), 4)))
        print({"torch", "pandas", "vortex", "typer", "rich", "perfetto"} & set(sys.modules))
    """
    run_python(code, tmp_path / "a.parquet", "write")
    assert run_python(code, tmp_path / "a.parquet", "read") == "set()\n"
