"""A kernel launch with everything but its tensors decided.

Triton's own dispatch specialises a kernel on whichever sizes happen to be 1 or multiples of 16,
so a new image size can cost a compilation. Here the solver says what the compiler may assume:
a plain int is opaque, `Multiple` promises a factor, and `Fixed` is compiled in.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from solvent.errors import NotApplicableError
from solvent.runtime import compiler, cuda_driver, language, tensor_map
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device
from solvent.runtime.language import tl
from solvent.runtime.tensor_map import TensorMap

INT32_LIMIT = 2**31
# The pass of Triton 3.6 to 3.9 that prepares buffer loads fails on a transposed tile of pointers (the first two),
# and runs out of memory on a long unrolled chain of `pointer += step` (the others).
_NO_BUFFER_LOADS = ("strip_data", "strip_weights", "spread_tiles", "collect_tiles")
_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}


# These are not frozen, which would treble the time to make one: a launch takes dozens.
@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    """A tensor argument. `offset` selects a region of a byte tensor, such as the workspace."""

    dtype: torch.dtype
    alignment: int
    offset: int = 0


@dataclass(slots=True, unsafe_hash=True)
class Multiple:
    """A run-time integer that the compiler may take to be a multiple of `factor`."""

    value: int
    factor: int


@dataclass(slots=True, unsafe_hash=True)
class Fixed:
    """A value compiled into the kernel, for arguments that are not declared `tl.constexpr`."""

    value: Any


class _Float:
    """The place of a number that each call gives."""


_FLOAT, _ABSENT = _Float(), Fixed(None)
_variants: BoundedCache[Hashable, compiler.Specialization] = BoundedCache(8192)
"""By a flat form of the arguments. Launches share one object, whose hash and text are worked out once."""

Integer = Any
"""An int, Multiple or Fixed on the host; inside the kernel, the number itself."""


class Launch:
    """Call it with one tensor for each of `pointers`, which are the kernel's first parameters.

    Tensor maps come first. A pointer that is None is compiled in as None, and its tensor is ignored.
    The next `scalars` parameters are fp64 numbers, which each call gives after its tensors. `arguments`
    gives the others by name, and may hold (named) tuples. With `wide`, integers have 64 bits.
    `overlaps` is for kernels that wait for earlier ones themselves: see `overlap`. `reserved_bytes`
    of shared memory are added to the compiler's, for `hopper.shared_memory`. `registers` limits a thread's.
    """

    def __init__(
        self,
        kernel: Any,
        device: Device,
        programs: int,
        pointers: Sequence[TensorMap | Pointer | None],
        arguments: Mapping[str, Any],
        *,
        scalars: int = 0,
        wide: bool = False,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        overlaps: bool = False,
        reserved_bytes: int = 0,
    ) -> None:
        if programs >= INT32_LIMIT:
            raise NotApplicableError(f"{programs} programs are more than one launch can have")
        self._pointers = tuple(pointers)
        self._programs = programs
        self._arguments = tuple(
            [
                Fixed(arguments[name]) if constant else arguments[name]
                for name, constant in _parameters(kernel.fn)[len(pointers) + scalars :]
            ]
        )
        everything = (*[pointer or _ABSENT for pointer in pointers], *[_FLOAT] * scalars, *self._arguments)
        form: list[Any] = [id(kernel), wide, warps, stages, device, registers]
        self._integers: list[int] = []
        _flatten(everything, form, self._integers)
        _check_range(self._integers, wide)
        if (specialization := _variants.get(key := tuple(form))) is None:
            _variants.put(key, specialization := _variant(kernel, everything, wide, warps, stages, device, registers))
        self.specialization = specialization
        self._wide, self._scalars, self._overlaps = wide, scalars, overlaps
        self.reserved_bytes = reserved_bytes
        self.maps = [pointer for pointer in pointers if isinstance(pointer, TensorMap)]
        self._places = [(i, pointer.offset) for i, pointer in enumerate(pointers) if pointer]
        self._start: cuda_driver.Start | None = None

    def promise_extent(self, extent_bytes: int) -> None:
        """Before `prepare`: no tensor of a call spans more, gaps included. AMD's buffer loads reach only 2 GiB."""
        if (
            extent_bytes < INT32_LIMIT
            and not self._wide
            and self.specialization.kernel.fn.__name__ not in _NO_BUFFER_LOADS
        ):
            self.specialization = replace(self.specialization, buffer_loads=True)

    def prepare(self) -> None:
        """Compiles and loads the kernel, so that calls only launch."""
        device = self.specialization.device
        if self._start or device.interpreted:
            return
        with device.made_current():
            binary, function = compiler.load(self.specialization, self.reserved_bytes)
            if function is None:
                self._start = self._through_triton(binary)
            else:
                sizes = device.torch_device.index, self._programs, self.reserved_bytes
                parameters = self.maps, self.parameter_format(), self._integers
                self._start = cuda_driver.bind(binary, function, *sizes, *parameters, self._overlaps)
                self._arguments = ()  # thousands of launches are kept, and the garbage collector would visit it all

    def __call__(self, *tensors: Any) -> None:
        """The launch's GPU must be the current one."""
        if self._start:
            values = [tensors[i].data_ptr() + offset for i, offset in self._places]
            if self._scalars:
                values += tensors[-self._scalars :]
            self._start(values)
        elif self.specialization.device.interpreted:
            self._interpret(tensors)
        else:
            raise AssertionError("a launch that runs must be listed in its plan's `launches`")

    def parameter_format(self) -> str:
        """The parameters after the maps, a letter of `struct` each. Triton adds two pointers to its scratch memory."""
        pointers, integers = len(self._places) - len(self.maps), len(self._integers)
        return "P" * pointers + "d" * self._scalars + ("q" if self._wide else "i") * integers + "PP"

    def _through_triton(self, binary: Any) -> cuda_driver.Start:
        launcher, function, metadata = binary.run, binary.function, binary.packed_metadata
        index, current_stream = self.specialization.device.torch_device.index, torch._C._cuda_getCurrentRawStream
        programs, pointers, values = self._programs, self._pointers, _plain(self._arguments, lambda value: value)

        def start(varying: Sequence[float]) -> None:
            remaining = iter(varying)
            given = [*[pointer and next(remaining) for pointer in pointers], *remaining]
            launcher(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *given, *values)

        return start

    def _interpret(self, tensors: Sequence[Any]) -> None:
        count = len(tensors) - self._scalars
        typed = [
            _region(tensor, pointer) if pointer else None
            for tensor, pointer in zip(tensors[:count], self._pointers, strict=True)
        ]
        scalars = map(float, tensors[count:])
        self.specialization.kernel[(self._programs,)](*typed, *scalars, *_plain(self._arguments, tl.constexpr))


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[tuple[str, bool]]:
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, "constexpr" in str(p.annotation)) for p in parameters]


def _like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _plain(argument: Any, constant: Callable[[Any], Any]) -> Any:
    if isinstance(argument, tuple):
        return _like(argument, (_plain(item, constant) for item in argument))
    if isinstance(argument, Fixed):
        return constant(argument.value)
    return argument.value if isinstance(argument, Multiple) else argument


def _flatten(arguments: tuple[Any, ...], form: list[Any], integers: list[int]) -> None:
    """Adds to `form` all that the compiler sees of the arguments, and to `integers` what it does not."""
    for argument in arguments:
        kind = type(argument)
        if kind is int:
            form.append(1)
            integers.append(argument)
        elif kind is Fixed:
            form.append((type(argument.value), argument.value))
        elif kind is Multiple:
            if argument.value % argument.factor:
                raise AssertionError(f"a false promise to the compiler: {argument}")
            form.append(argument.factor)
            integers.append(argument.value)
        elif isinstance(argument, tuple):
            form.append(kind)
            _flatten(argument, form, integers)
            form.append(None)
        elif kind is Pointer:
            form.append((argument.dtype, argument.alignment))
        elif kind is TensorMap or kind is _Float:
            form.append(kind)
        else:  # such as a bool
            _flatten((int(operator.index(argument)),), form, integers)


def _check_range(integers: Sequence[int], wide: bool) -> None:
    integer, limit = ("i64", 2**63) if wide else ("i32", INT32_LIMIT)
    for value in (min(integers), max(integers)) if integers else ():
        if not -limit <= value < limit:
            raise NotApplicableError(f"the kernel argument {value} does not fit in {integer}")


def _region(tensor: torch.Tensor, pointer: TensorMap | Pointer) -> Any:
    if tensor.dtype == torch.uint8:
        tensor = tensor[pointer.offset :].view(pointer.dtype)
    alignment = pointer.alignment if isinstance(pointer, Pointer) else tensor_map.ALIGNMENT
    if tensor.data_ptr() % alignment:  # on a GPU this would be a fault
        raise AssertionError(f"a tensor is not aligned to the promised {alignment} bytes")
    return tensor if isinstance(pointer, Pointer) else tl.constexpr([pointer, tensor])


def _variant(
    kernel: Any, arguments: tuple[Any, ...], wide: bool, warps: int, stages: int, device: Device, registers: int | None
) -> compiler.Specialization:
    constants: list[tuple[compiler.ArgumentPath, Any]] = []
    multiples: list[tuple[compiler.ArgumentPath, int]] = []
    language.hash_in_order()

    def visit(argument: Any, path: compiler.ArgumentPath) -> Any:
        if isinstance(argument, tuple):
            return _like(argument, (visit(item, (*path, i)) for i, item in enumerate(argument)))
        if isinstance(argument, Fixed):
            constants.append((path, argument.value))
            return "constexpr"
        if isinstance(argument, _Float):
            return "fp64"
        if isinstance(argument, TensorMap):
            return tensor_map.TYPE_NAME
        if isinstance(argument, Pointer):
            multiples.append((path, argument.alignment))
            return "*" + _TYPE_NAMES[argument.dtype]
        if isinstance(argument, Multiple) and argument.factor > 1:
            multiples.append((path, argument.factor))
        return "i64" if wide else "i32"

    types = visit(arguments, ())
    return compiler.Specialization(kernel, types, tuple(constants), tuple(multiples), warps, stages, device, registers)
