"""Triton's interpreter, made to heed assertions, as a GPU does, and to call helpers quickly."""

import dataclasses

from triton.runtime import interpreter


def tune(monkeypatch):
    builder, kernels = interpreter.interpreter_builder, interpreter.InterpretedFunction
    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    run, patched = kernels.run, set()

    def launch(kernel, *arguments, **named):
        patched.clear()
        return run(kernel, *arguments, **named)

    def call(helper, *arguments, **named):
        """Triton patches its language anew for every call, which is most of a test's time."""
        if helper.fn.__module__ not in patched:
            patched.add(helper.fn.__module__)
            interpreter._patch_lang(helper.fn)
        return helper.rewrite()(*arguments, **named)

    monkeypatch.setattr(builder, "options", options)
    monkeypatch.setattr(kernels, "run", launch)
    monkeypatch.setattr(kernels, "__call__", call)
