"""Makes Triton's interpreter quicker without changing a result.

It checks, promotes and broadcasts types anew for each operation, which takes far longer than the arithmetic. Here
Triton does that once for each pair of types, and NumPy alone does the operations that follow.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_SIGNED = {"int32", "int64"}
_NUMBERS = {*_SIGNED, "uint32", "fp32", "fp64"}
_BITS = {*_SIGNED, "uint32", "int1"}
OPERATORS = {
    "add": (np.add, _NUMBERS),
    "sub": (np.subtract, _NUMBERS),
    "mul": (np.multiply, _NUMBERS),
    "mod": (np.fmod, _SIGNED),
    "floordiv": (lambda a, b: (a - np.fmod(a, b)) // b, _SIGNED),  # it rounds towards zero
    "and": (np.bitwise_and, _BITS),
    "or": (np.bitwise_or, _BITS),
    "xor": (np.bitwise_xor, _BITS),
    "lshift": (np.left_shift, {*_SIGNED, "uint32"}),
    "rshift": (np.right_shift, {*_SIGNED, "uint32"}),
    "lt": (np.less, _NUMBERS),
    "le": (np.less_equal, _NUMBERS),
    "gt": (np.greater, _NUMBERS),
    "ge": (np.greater_equal, _NUMBERS),
    "eq": (np.equal, _NUMBERS),
    "ne": (np.not_equal, _NUMBERS),
}
"""NumPy's function for each operator, and the types for which it follows Triton's rules."""


def _kind(tensor):
    """The interpreter does not always keep a tensor's values in an array of its type and shape."""
    handle = tensor.handle
    return tensor.type.name, handle.dtype.name, handle.data.dtype, handle.data.shape


def _like(model, data):
    """A tensor of the same kind as `model`, with other values."""
    handle, tensor = object.__new__(TensorHandle), object.__new__(tl.tensor)
    handle.data, handle.dtype, handle.attr = data, model.handle.dtype, {}
    tensor.__dict__ = {**model.__dict__, "handle": handle}
    return tensor


def _fits(data, model):
    return (type(data), data.dtype, data.shape) == (np.ndarray, model.handle.data.dtype, model.handle.data.shape)


def _function(name, tensor, other):
    """NumPy's function for these operands, or None."""
    function, types = OPERATORS[name]
    others = set() if type(other) is int else {other.dtype.name}
    if name == "add" and tensor.dtype.is_ptr() and others <= _SIGNED:
        size = max(1, tensor.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointers, offsets: pointers + size * np.asarray(offsets).astype(np.uint64)
    both = {tensor.dtype.name, *others}
    return function if both <= types and (len(both) == 1 or both == _SIGNED) else None


def _operator(name, reflected):
    slow, known = getattr(tl.tensor, f"__{'r' * reflected}{name}__"), {}

    def operate(self, other):
        operand = other.value if type(other) is tl.constexpr else other
        if type(operand) is tl.tensor:
            key, operands = (_kind(self), _kind(operand)), (self.handle.data, operand.handle.data)
        elif type(operand) is int and 0 <= operand < 2**31:
            key, operands = _kind(self), (self.handle.data, operand)
        else:
            return slow(self, other, _semantic=interpreter_semantic)
        if reflected:
            operands = operands[::-1]
        if shortcut := known.get(key):
            return _like(shortcut[0], shortcut[1](*operands))
        result = slow(self, other, _semantic=interpreter_semantic)
        if key not in known:
            function = None if reflected and self.dtype.is_ptr() else _function(name, self, operand)
            known[key] = function and _fits(function(*operands), result) and (result, function)
        return result

    operate.slow = slow
    return operate


def _remember_new_axes():
    slow, known = tl.tensor.__getitem__, {}

    def index(self, slices):
        key = _kind(self), repr(slices)
        if key in known:
            return _like(known[key], self.handle.data.reshape(known[key].handle.data.shape))
        result = slow(self, slices, _semantic=interpreter_semantic)
        if result.handle.data.dtype == self.handle.data.dtype:
            known[key] = result
        return result

    tl.tensor.__getitem__ = index


def _remember_broadcasts():
    slow, known = interpreter_semantic.broadcast_impl_value, {}

    def spread(tensor, model):
        if model is None:
            return tensor
        data = np.empty(model.handle.data.shape, model.handle.data.dtype)
        data[...] = tensor.handle.data
        return _like(model, data)

    def broadcast(left, right):
        key = _kind(left), _kind(right)
        if models := known.get(key):
            return spread(left, models[0]), spread(right, models[1])
        results = slow(left, right)
        known[key] = [None if new is old else new for new, old in zip(results, (left, right), strict=True)]
        return results

    interpreter_semantic.broadcast_impl_value = broadcast


def _remember_casts():
    slow, known, plain = interpreter_semantic.cast, {}, {*_NUMBERS, "uint64"}

    def cast(tensor, target, fp_downcast_rounding=None):
        source, name = tensor.dtype.name, target.scalar.name
        is_plain = {source, name} <= plain or {source, name} == {"fp16", "fp32"}
        if fp_downcast_rounding is not None or not is_plain:
            return slow(tensor, target, fp_downcast_rounding)
        if source == name:
            return tensor
        key = _kind(tensor), name
        if key not in known:
            known[key] = slow(tensor, target)
        return _like(known[key], tensor.handle.data.astype(known[key].handle.data.dtype))

    interpreter_semantic.cast = cast


def _pass_what_needs_no_work():
    promote, index = interpreter_semantic.binary_op_type_checking_impl, tl.constexpr.__getitem__

    def promote_operands(left, right, *rest, **options):
        is_pair = type(left) is type(right) is tl.tensor
        if is_pair and left.type.name == right.type.name and left.dtype.name in _NUMBERS:
            return left, right
        return promote(left, right, *rest, **options)

    def index_constant(self, place):
        return self.value[place] if type(place) is int else index(self, place)

    interpreter_semantic.binary_op_type_checking_impl, tl.constexpr.__getitem__ = promote_operands, index_constant


def _remember_types():
    def numpy_type(dtype):
        name = dtype.scalar.name
        if name not in numpy_types:
            numpy_types[name] = look_up_type(dtype)
        return numpy_types[name]

    def start_block_type(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in block_fields:
            new_block_type(self, element, shape)
            block_fields[key] = dict(vars(self))
        self.__dict__ = {**block_fields[key], "element_ty": element}

    def start_tensor(self, handle, kind):
        if kind.name not in tensor_fields:
            new_tensor(self, handle, kind)
            tensor_fields[kind.name] = dict(vars(self), handle=None)
        self.__dict__ = {**tensor_fields[kind.name], "handle": handle, "type": kind, "dtype": kind.scalar}

    numpy_types, block_fields, tensor_fields = {}, {}, {}
    look_up_type, interpreter._get_np_dtype = interpreter._get_np_dtype, numpy_type
    new_block_type, tl.block_type.__init__ = tl.block_type.__init__, start_block_type
    new_tensor, tl.tensor.__init__ = tl.tensor.__init__, start_tensor


def _patch_once():
    """Triton swaps its language for the interpreter's at each launch and each call. This process needs no other."""
    patch, patched = interpreter._patch_lang, set()

    def patch_language(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    def call_helper(self, *arguments, **keywords):
        if not self.fn.__module__.startswith("solvent"):
            patch_language(self.fn)
        return self.rewrite()(*arguments, **keywords)

    interpreter._patch_lang, interpreter.InterpretedFunction.__call__ = patch_language, call_helper


def install():
    _patch_once()
    _remember_types()
    _remember_broadcasts()
    _remember_new_axes()
    _remember_casts()
    _pass_what_needs_no_work()
    for name in OPERATORS:
        setattr(tl.tensor, f"__{name}__", _operator(name, reflected=False))
    for name in ("add", "sub", "mul"):
        setattr(tl.tensor, f"__r{name}__", _operator(name, reflected=True))
