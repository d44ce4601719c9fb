"""Mends Triton's interpreter where it differs from a GPU, so that kernels need no special cases."""

from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _as_float(handle):
    """The interpreter keeps bf16 as integers, and would multiply those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _inline_asm(asm, constraints, args, dtype, is_pure, pack):
    """The interpreter runs no PTX. These instructions are all that kernels use without an emulator."""
    instructions = {"lg2.approx.f32": tl.log2, "mov.b32": lambda value: value}
    return instructions[asm.split()[0]](*args)


def mend():
    binary, dot, cast, patch_tensor = (
        InterpreterBuilder.binary_op,
        InterpreterBuilder.create_dot,
        InterpreterBuilder.cast_impl,
        interpreter._patch_lang_tensor,
    )

    def create_dot(self, a, b, *rest):
        return dot(self, _as_float(a), _as_float(b), *rest)

    def binary_op(self, left, right, function):
        result = binary(self, _as_float(left), _as_float(right), function)
        is_narrow = left.dtype.scalar == tl.bfloat16 and result.data.dtype == np.float32
        return cast_impl(self, result, tl.bfloat16) if is_narrow else result

    def cast_impl(self, source, target):
        if target.scalar == tl.bfloat16 and source.dtype.scalar == tl.float32:  # it would truncate
            bits = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
            return TensorHandle(bits.numpy(), tl.bfloat16)
        return cast(self, _as_float(source), target)

    def patch_lang_tensor(tensor, scope):  # Triton 3.6 with NumPy 2.4 cannot loop to a run-time bound
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def new_constant(cls, value=None):
        """A constant times a tensor would be a constant that holds a tensor."""
        return value if isinstance(value, tl.tensor) else object.__new__(cls)

    def with_plain_mask(access, place):
        """A mask that a scalar comparison went into can be held as integers, which Triton 3.9 refuses."""

        def masked(*arguments):
            mask = TensorHandle(arguments[place].data.astype(bool, copy=False), tl.int1)
            return access(*arguments[:place], mask, *arguments[place + 1 :])

        return masked

    InterpreterBuilder.create_masked_load = with_plain_mask(InterpreterBuilder.create_masked_load, 2)
    InterpreterBuilder.create_masked_store = with_plain_mask(InterpreterBuilder.create_masked_store, 3)
    tl.inline_asm_elementwise = _inline_asm
    tl.extra.cuda.gdc_wait = tl.extra.cuda.gdc_launch_dependents = lambda: None  # kernels run one after another
    tl.constexpr.__new__ = new_constant
    tl.constexpr.__len__ = lambda self: len(self.value)  # the compiler unwraps the argument of `len`
    tl.constexpr.__rmod__ = lambda self, other: tl.constexpr(other % self.value)  # a loop counts in plain ints here
    InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl = create_dot, cast_impl
    InterpreterBuilder.binary_op = binary_op
    interpreter._patch_lang_tensor = patch_lang_tensor
    # It would work out every integer overflow, at twice the cost of the kernel, and then assert nothing.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
