"""The `@operation` decorator, which gives kernels a function that is written in LLVM's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.extending import lower_builtin

I32, I64 = ir.IntType(32), ir.IntType(64)

Operation: TypeAlias = Callable[..., ir.Value]


class Call(NamedTuple):
    """One use of an operation in a kernel."""

    context: BaseContext
    builder: ir.IRBuilder
    signature: Signature

    @property
    def result_type(self) -> ir.Type:
        return self.context.get_value_type(self.signature.return_type)


def operation(
    signature: Signature | Callable[..., Signature | None],
) -> Callable[[Operation], Operation]:
    """Decorates `emit(call, *values)`, which kernels then call without its first argument.

    `signature` may be a function of the arguments' types, which gives None to refuse them.
    """

    def define(emit: Operation) -> Operation:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = emit

            def generic(self, kinds: Sequence[types.Type], keywords: object) -> Signature | None:
                return signature if isinstance(signature, Signature) else signature(*kinds)

        def lower(
            context: BaseContext, builder: ir.IRBuilder, used: Signature, values: Sequence[ir.Value]
        ) -> ir.Value:
            # LLVM rewrites loops over raw addresses as offsets from null. Numba then optimises that
            # code again within its caller, where such loads would count as undefined.
            set.add(
                builder.function.attributes, "null_pointer_is_valid"
            )  # llvmlite may not list it
            return emit(Call(context, builder, used), *values)

        infer_global(emit, types.Function(Typing))
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return define
