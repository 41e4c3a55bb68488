"""Compiles the kernels that a test launches, for NVIDIA's and AMD's GPUs, without having either."""

import contextlib
import importlib
import inspect
import json
import os
import subprocess
import sys

TARGETS = {"cubin": ("cuda", 90, 32), "hsaco": ("hip", "gfx942", 64)}


@contextlib.contextmanager
def compiling(*kernels):
    """Expects each kernel to be launched in the block, and compiles every form of it that was.

    Gives a list, which then holds the PTX and the AMDGCN text of each.
    """
    launches, assembly = {}, []
    for kernel in kernels:
        kernel.pre_run_hooks.append(_recorder(kernel, launches))
    try:
        yield assembly
    finally:
        for kernel in kernels:
            kernel.pre_run_hooks.pop()
    assert {launch["name"] for launch in launches.values()} == {k.fn.__name__ for k in kernels}
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps(list(launches.values())),
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    assembly.extend(json.loads(done.stdout))


def _recorder(kernel, launches):
    from triton.runtime.jit import mangle_type

    signature = inspect.signature(kernel.fn)

    def record(*arguments, **named):
        named = {name: value for name, value in named.items() if name in signature.parameters}
        bound = signature.bind(*arguments, **named)
        bound.apply_defaults()
        launch = {"module": kernel.fn.__module__, "name": kernel.fn.__name__}
        launch |= {"types": {}, "constants": {}, "ones": []}
        for name, value in bound.arguments.items():
            if "constexpr" in str(signature.parameters[name].annotation) or value is None:
                launch["types"][name], launch["constants"][name] = "constexpr", repr(value)
            else:
                launch["types"][name] = mangle_type(value)
                launch["ones"] += [name] if type(value) is int and value == 1 else []
        launches[repr(launch)] = launch

    return record


def _compile(launch):
    import triton
    from triton.backends.compiler import GPUTarget

    kernel = getattr(importlib.import_module(launch["module"]), launch["name"])
    types = launch["types"]
    constants = {name: eval(text, {"triton": triton}) for name, text in launch["constants"].items()}
    for parameter in kernel.params:  # as a real launch does
        if parameter.name in launch["ones"] and not parameter.do_not_specialize:
            types[parameter.name], constants[parameter.name] = "constexpr", 1
    source = triton.compiler.ASTSource(kernel, types, constexprs=constants)
    for binary, target in TARGETS.items():
        options = {"enable_fp_fusion": False}
        forms = triton.compile(source, target=GPUTarget(*target), options=options).asm
        assert forms[binary]
        yield forms["ptx" if binary == "cubin" else "amdgcn"]


if __name__ == "__main__":
    json.dump([text for launch in json.load(sys.stdin) for text in _compile(launch)], sys.stdout)
