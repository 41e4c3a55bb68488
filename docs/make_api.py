"""Prints docs/api.md, which griffe2md renders from the docstrings. `make docs` saves it."""

import re
from pathlib import Path

import griffe
import griffe2md

HEAD = """\
# API reference

`make docs` generates this page from the docstrings, and the tests run its examples. They assume
`import numpy as np, pyarrow as pa, pyarrow.compute as pc, rowlane as rl` and
`from rowlane import nixl`. The example of a method continues that of its class.

| In a signature | Is |
|---|---|
| `ArrayOrTensor` | A NumPy array or a torch tensor |
| `Memory` | One of those, or a buffer of bytes |
| `DescriptorRows` | `Descriptors`, or the rows that they are made from |
| `Dependency` | An `Event`, or a `torch.cuda.Event` |
| `Indices` | Integers, as a list, an array or a tensor |
| `Device` | What `torch.device` takes, such as `"cuda"` |
| `PathName` | A string or a path object |

"""
CONFIG = {
    "summary": False,
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_signature_annotations": True,
    "line_length": 100,
}
EXAMPLE = r'<details class="example".*?</summary>\s*(.*?)\s*</details>'


def render() -> str:
    source = Path(__file__).parent.parent / "src"
    package = griffe.load(
        "rowlane",
        search_paths=[source],
        docstring_parser="google",
        docstring_options={"warnings": False},  # it takes a named tuple to have no arguments
        resolve_aliases=True,
    )
    for name in "Dataset", "Event", "Peer", "Rows":  # callers get these, and never make them
        package[name].final_target.members.pop("__init__", None)
    text = griffe2md.render_object_docs(package, CONFIG)
    text = re.sub(r" \(<code>.*</code>\)", "", text)  # the signature shows the types
    text = re.sub(EXAMPLE, r"```pycon\n\1\n```", text, flags=re.DOTALL)
    names = re.findall(r"^### `rowlane\.(\w+)`", text, re.MULTILINE)
    contents = ", ".join(f"[`{name}`](#{_anchor(name, names)})" for name in names)
    return HEAD + contents + "\n\n" + re.sub(r"\n{3,}", "\n\n", text).strip()


def _anchor(name: str, names: list[str]) -> str:
    """Anchors are in lower case, so that of `ragged` is numbered after that of `Ragged`."""
    is_second = name.lower() in map(str.lower, names[: names.index(name)])
    return f"rowlane{name.lower()}{'-1' * is_second}"


if __name__ == "__main__":
    print(render())
