"""The shortcuts in the interpreter give what Triton's own code gives."""

import itertools

import numpy as np
import pytest

from solvent.runtime import language
from solvent.runtime.language import tl

if not language.INTERPRETING:
    pytest.skip("needs the interpreter", allow_module_level=True)

from support.interpreter_shortcuts import OPERATORS
from triton.runtime import interpreter

TYPES = [tl.int1, tl.int32, tl.uint32, tl.int64, tl.float16, tl.float32, tl.float64, tl.pointer_type(tl.float16)]
TRITON = type(interpreter.interpreter_semantic)(interpreter.interpreter_builder)
"""The shortcuts are attributes of the interpreter's own instance, so this one has none."""
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*exceeds the maximum bitwidth")


def tensors(dtype, seed):
    generator = np.random.default_rng(seed)
    for shape in ([], [4], [2, 1]):
        numbers = generator.choice([-(2**31), -7, -1, 0, 1, 3, 30, 2**31 - 1], shape or 1)
        data = (numbers / 3 if dtype.is_floating() else numbers).astype(interpreter._get_np_dtype(dtype))
        yield tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, shape) if shape else dtype)


def outcome(function, *arguments, **keywords):
    try:
        result = function(*arguments, **keywords)
    except Exception as error:
        return type(error)
    return result.type.name, result.handle.dtype.name, result.handle.data.dtype, repr(result.handle.data.tolist())


@pytest.fixture(autouse=True)
def _interpreted_language():
    interpreter._patch_lang(outcome)


@pytest.mark.parametrize("name", [*OPERATORS, "radd", "rsub", "rmul"])
def test_operators(name):
    quick = getattr(tl.tensor, f"__{name}__")
    for seed, left, right in itertools.product(range(3), TYPES, TYPES):  # the first use is Triton's in any case
        others = [*tensors(right, seed + 3), *([1 + seed, -2, tl.constexpr(5 * seed), 2**31] if left is right else [])]
        for a, b in itertools.product(tensors(left, seed), others):
            assert outcome(quick, a, b) == outcome(quick.slow, a, b, _semantic=TRITON), (a, b)


def test_casts_and_new_axes():
    for seed, source in itertools.product(range(3), TYPES[:-1]):
        for tensor in tensors(source, seed):
            for target in (*TYPES[:-1], tl.bfloat16):
                assert outcome(tensor.to, target) == outcome(TRITON.cast, tensor, target), (tensor, target)
            assert outcome(tensor.__getitem__, None) == outcome(TRITON.expand_dims, tensor, 0), tensor
