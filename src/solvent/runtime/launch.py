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
from solvent.runtime import compiler, cuda_driver, language, tensor_map, torch_internals
from solvent.runtime.cache import BoundedCache
from solvent.runtime.device import Device
from solvent.runtime.dtypes import DATA_TYPES
from solvent.runtime.tensor_map import TensorMap

INT32_LIMIT = 2**31
# The pass of Triton 3.6 to 3.9 that prepares buffer loads fails on a transposed tile of pointers (the first two),
# and runs out of memory on a long unrolled chain of `pointer += step` (the others).
_NO_BUFFER_LOADS = ("grouped_fprop_dgrad", "grouped_wgrad", "winograd_transform", "winograd_inverse")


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


class Scalar:
    """An fp64 argument whose value each call gives. `SCALAR` is the one instance."""


SCALAR = Scalar()
PerCall = TensorMap | Pointer | Scalar | tuple[Any, ...] | None
"""A kernel parameter that each call fills in, or a (named) tuple of such parameters. None is an absent tensor."""

_ADDRESS = torch.Tensor.data_ptr
_specializations: BoundedCache[Hashable, compiler.Specialization] = BoundedCache(8192)
"""By a flat form of the arguments. Launches share one object, whose hash and digest are worked out once."""

Integer = Any
"""An int, Multiple or Fixed on the host; inside the kernel, the number itself."""


class Launch:
    """One kernel launch. Call it with one value for each leaf of `pointers`, flat and in order, then the `scalars`.

    - `pointers` describes the kernel's first parameters, and may hold (named) tuples. TMA descriptors come first,
      alone or in a plain tuple. A leaf that is None is compiled in as None, and the value given for it is ignored.
    - `scalars` is the number of `SCALAR` parameters that follow them.
    - `arguments` gives the other parameters by name, and may hold (named) tuples too.
    - `wide` makes every integer 64-bit. `registers` limits the registers of a thread.
    - `overlaps` turns on programmatic dependent launch (PDL), for kernels that call `overlap.wait_for_earlier`.
    - `cooperative` keeps all programs resident at once, as a grid barrier needs. `cluster` runs that many consecutive
      programs as a thread block cluster. `prepare` refuses a launch that the GPU has no room for.
    - `reserved_bytes` of shared memory are added to the compiler's, for `sm90.shared_memory`.
    """

    def __init__(
        self,
        kernel: Any,
        device: Device,
        programs: int,
        pointers: Sequence[PerCall],
        arguments: Mapping[str, Any],
        *,
        scalars: int = 0,
        wide: bool = False,
        warps: int = 4,
        stages: int = 1,
        registers: int | None = None,
        overlaps: bool = False,
        cooperative: bool = False,
        cluster: int = 1,
        reserved_bytes: int = 0,
    ) -> None:
        if programs >= INT32_LIMIT:
            raise NotApplicableError(f"{programs} programs are more than one launch can have")
        self._grid = cuda_driver.Grid(programs, overlaps, cooperative, cluster)
        if reason := self._grid.refusal(device):
            raise NotApplicableError(reason)
        self._per_call = (*pointers, *[SCALAR] * scalars)
        self._arguments = tuple(
            [
                Fixed(arguments[name]) if constant else arguments[name]
                for name, constant in _parameters(kernel.fn)[len(self._per_call) :]
            ]
        )
        everything = self._per_call + self._arguments
        form: list[Any] = [id(kernel), wide, warps, stages, device, registers]
        self._integers: list[int] = []
        _flatten(everything, form, self._integers)
        _check_range(self._integers, wide)
        if (specialization := _specializations.get(key := tuple(form))) is None:
            _specializations.put(
                key, specialization := _specialize(kernel, everything, wide, warps, stages, device, registers)
            )
        self.specialization = specialization
        self._wide = wide
        self.reserved_bytes = reserved_bytes
        self.maps = [pointer for pointer in leaves(pointers) if isinstance(pointer, TensorMap)]
        self._start: cuda_driver.Start | None = None

    def promise_extent(self, extent_bytes: int) -> None:
        """Promises, before `prepare`, that no tensor spans more, gaps included. AMD's buffer loads reach only 2 GiB."""
        if (
            extent_bytes < INT32_LIMIT
            and not self._wide
            and self.specialization.kernel.fn.__name__ not in _NO_BUFFER_LOADS
        ):
            self.specialization = replace(self.specialization, buffer_loads=True)

    def prepare(self) -> None:
        """Compiles and loads the kernel, so that calls only launch."""
        device = self.specialization.device
        if self._start:
            return
        with device.made_current():
            binary, function = compiler.load(self.specialization, self.reserved_bytes)
            self._index_values()
            if function is None:
                self._start = self._through_triton(binary)
            else:
                parameters = self.maps, self.parameter_format(), self._integers
                self._start = cuda_driver.bind(binary, function, device, self._grid, self.reserved_bytes, *parameters)
                self._arguments = ()  # thousands of launches are kept, and the garbage collector would visit it all

    def __call__(self, *given: Any) -> None:
        self.run(given)

    def run(self, given: Sequence[Any]) -> None:
        """Launches on the current stream. The launch's GPU must be the current one."""
        if not self._start:
            raise AssertionError("a launch that runs must be listed in its plan's `launches`")
        values = [*map(_ADDRESS, self._tensors(given))]
        for position, offset in self._offsets:
            values[position] += offset
        for position, index in self._scalars:
            values.insert(position, given[index])
        self._start(values)

    def parameters(self) -> tuple[Any, ...]:
        """All that the launch hands to the driver besides its kernel and tensors. A record's revision hashes it."""
        tensors = [leaf for leaf in leaves(self._per_call) if leaf is not SCALAR]
        per_call = [leaf.offset if isinstance(leaf, Pointer) else leaf for leaf in tensors]
        return tuple(self._grid), self._integers, per_call, self.reserved_bytes

    def parameter_format(self) -> str:
        """The parameters after the TMA descriptors, a `struct` letter each. Triton adds two scratch pointers."""
        per_call = ["d" if leaf is SCALAR else "P" for leaf in leaves(self._per_call)[len(self.maps) :] if leaf]
        return "".join(per_call) + ("q" if self._wide else "i") * len(self._integers) + "PP"

    def _index_values(self) -> None:
        """Works out where a call's values go. All addresses are then read by one `map`, with no Python loop."""
        present = [(index, leaf) for index, leaf in enumerate(leaves(self._per_call)) if leaf]
        tensors = [(index, leaf) for index, leaf in present if leaf is not SCALAR]
        self._tensors = picker([index for index, _ in tensors])
        self._offsets = tuple((position, leaf.offset) for position, (_, leaf) in enumerate(tensors) if leaf.offset)
        self._scalars = tuple((position, index) for position, (index, leaf) in enumerate(present) if leaf is SCALAR)

    def _through_triton(self, binary: Any) -> cuda_driver.Start:
        if self._grid.cooperative or self._grid.cluster > 1:
            raise NotApplicableError(
                f"{binary.name} needs Triton's launcher, which takes no cooperative grid or cluster"
            )
        launcher, function, metadata = binary.run, binary.function, binary.packed_metadata
        index, current_stream = self.specialization.device.torch_device.index, torch_internals.current_raw_stream
        programs, per_call, frozen = self._grid.programs, self._per_call, _plain(self._arguments, lambda value: value)

        def start(values: Sequence[float]) -> None:
            remaining = iter(values)
            given = map_leaves(lambda leaf: leaf and next(remaining), per_call)
            launcher(programs, 1, 1, current_stream(index), function, metadata, None, None, None, *given, *frozen)

        return start


def leaves(tree: Iterable[Any]) -> list[Any]:
    """The items of nested tuples, depth first."""
    flat = []
    for item in tree:
        if isinstance(item, tuple):
            flat += leaves(item)
        else:
            flat.append(item)
    return flat


def map_leaves(function: Callable[[Any], Any], tree: tuple[Any, ...]) -> tuple[Any, ...]:
    """Nested (named) tuples like `tree`, with `function` applied to each leaf, depth first."""
    return _like(tree, [map_leaves(function, item) if isinstance(item, tuple) else function(item) for item in tree])


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Like `operator.itemgetter`, but the result is a sequence for any number of indices."""
    first = indices[0] if indices else 0
    if list(indices) == list(range(first, first + len(indices))):
        return operator.itemgetter(slice(first, first + len(indices)))
    return operator.itemgetter(*indices)


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[tuple[str, bool]]:
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, "constexpr" in str(p.annotation)) for p in parameters]


def _like(original: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)


def _plain(arguments: tuple[Any, ...], constant: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The arguments without their promises to the compiler. `constant` wraps those that are compiled in."""

    def unwrap(argument: Any) -> Any:
        if isinstance(argument, Fixed):
            return constant(argument.value)
        return argument.value if isinstance(argument, Multiple) else argument

    return map_leaves(unwrap, arguments)


def _flatten(arguments: tuple[Any, ...], form: list[Any], integers: list[int]) -> None:
    """Adds to `form` all that the compiler sees of the arguments, and to `integers` what it does not."""
    for argument in arguments:
        kind = type(argument)
        if kind is int:
            form.append(1)
            integers.append(argument)
        elif argument is None:
            form.append(kind)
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
        elif kind is TensorMap or kind is Scalar:
            form.append(kind)
        else:  # such as a bool
            _flatten((int(operator.index(argument)),), form, integers)


def _check_range(integers: Sequence[int], wide: bool) -> None:
    integer, limit = ("i64", 2**63) if wide else ("i32", INT32_LIMIT)
    for value in (min(integers), max(integers)) if integers else ():
        if not -limit <= value < limit:
            raise NotApplicableError(f"the kernel argument {value} does not fit in {integer}")


def _specialize(
    kernel: Any, arguments: tuple[Any, ...], wide: bool, warps: int, stages: int, device: Device, registers: int | None
) -> compiler.Specialization:
    constants: list[tuple[compiler.ArgumentPath, Any]] = []
    multiples: list[tuple[compiler.ArgumentPath, int]] = []
    language.hash_in_order()

    def visit(argument: Any, path: compiler.ArgumentPath) -> Any:
        if isinstance(argument, tuple):
            return _like(argument, (visit(item, (*path, i)) for i, item in enumerate(argument)))
        if argument is None or isinstance(argument, Fixed):
            constants.append((path, argument and argument.value))
            return "constexpr"
        if isinstance(argument, Scalar):
            return "fp64"
        if isinstance(argument, TensorMap):
            return tensor_map.TYPE_NAME
        if isinstance(argument, Pointer):
            multiples.append((path, argument.alignment))
            return "*" + DATA_TYPES[argument.dtype].pointer
        if isinstance(argument, Multiple) and argument.factor > 1:
            multiples.append((path, argument.factor))
        return "i64" if wide else "i32"

    types = visit(arguments, ())
    return compiler.Specialization(kernel, types, tuple(constants), tuple(multiples), warps, stages, device, registers)
