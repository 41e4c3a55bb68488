"""What the formats' fuzzers share."""

import traceback

import pyarrow as pa


def is_a_bug(cause, kinds):
    """Whether an error's cause is of these kinds, and came from our code and not a library's."""
    if not isinstance(cause, kinds) or isinstance(cause, pa.ArrowException):
        return False
    return not traceback.extract_tb(cause.__traceback__)[-1].filename.endswith("foreign.py")
