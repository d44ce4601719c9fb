"""A warp's matrix instructions (`ldmatrix`, `stmatrix`, `mma.sync`), for kernels that are written thread by thread.

Such a kernel has no tiles. Each scalar is one register, which may differ between threads as in CUDA, and a fragment is
a tuple of them. An int32 holds two 16-bit values. Shared memory is addressed by plain integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin, numbered
from solvent.runtime.language import gl, tl

START_BYTES = 128
"""Shared memory that a launch must reserve besides what its kernel uses."""


def _ptx(text: str, results: str, arguments: Sequence[Any], semantic: Any, when: Any = None) -> tuple[Any, ...]:
    """`results` has a letter for each: f for fp32, and r for int32. In `text`, `wanted` is the predicate `when`."""
    values = [semantic.to_tensor(argument) for argument in arguments]
    if when is not None:
        text = f".reg .pred wanted; setp.ne.u32 wanted, ${len(results) + len(values)}, 0;\n{text}"
        values.append(semantic.cast(when, tl.int32))
    kinds = ["l" if value.dtype.is_ptr() else "f" if value.dtype == tl.float32 else "r" for value in values]
    constraints = ",".join([*(f"={kind}" for kind in results), *kinds])
    types = [tl.float32 if kind == "f" else tl.int32 for kind in results]
    handles, builder = [value.handle for value in values], semantic.builder
    call = builder.create_inline_asm(f"{{ {text} }}", constraints, handles, [t.to_ir(builder) for t in types], False, 1)
    return tuple(tl.tensor(call.get_result(i), kind) for i, kind in enumerate(types))


def _access(size: int, first: int) -> tuple[str, int, str]:
    """For `size` bytes: the access's type, the number of its registers, and their list from the operand `first`."""
    count = max(1, size // 4)
    return f"v{count}.b32" if count > 1 else f"u{8 * size}", count, f"{{{numbered(first, count)}}}"


def _kind(dtype: Any) -> str:
    return "f16" if dtype == tl.float16 else "bf16"


@builtin
def start(warps: int, _semantic: Any = None) -> tuple[Any, ...]:
    """The thread's number, and the address of the shared memory that the launch reserves, less `START_BYTES`."""
    # Triton declares shared memory only in a kernel that uses some.
    word = gl.full([1], 0, tl.int32, gl.BlockedLayout([1], [32], [warps], [0]), _semantic=_semantic)
    layout = gl.SwizzledSharedLayout(1, 1, 1, [0])
    gl.allocate_shared_memory(tl.int32, [1], layout, _semantic=_semantic).store(word, _semantic=_semantic)
    text = f"mov.u32 $0, %tid.x; mov.u32 $1, global_smem; add.u32 $1, $1, {START_BYTES};"
    thread, address = _ptx(text, "rr", [], _semantic)
    return thread.__and__(32 * warps - 1, _semantic=_semantic), address  # the mask tells the compiler its range


@builtin
def barrier(_semantic: Any = None) -> None:
    """Waits for all the program's threads."""
    _ptx("bar.sync 0;", "r", [], _semantic)


@builtin
def opaque(value: Any, _semantic: Any = None) -> Any:
    """The integer itself. The compiler then keeps no register in a loop for each value that follows from it."""
    return _ptx("mov.b32 $0, $1;", "r", [value], _semantic)[0]


@builtin
def any_lane(condition: Any, _semantic: Any = None) -> Any:
    """1 if the condition holds in any thread of the warp, and otherwise 0."""
    text = "vote.sync.any.pred wanted, wanted, 0xffffffff; selp.b32 $0, 1, 0, wanted;"
    return _ptx(text, "r", [], _semantic, condition)[0]


@builtin
def load_global(pointer: Any, mask: Any, size: int, _semantic: Any = None) -> tuple[Any, ...]:
    """The registers that hold 2 to 16 bytes from the pointer, or zeros where the mask is false.

    L2 fetches the whole 256 bytes round them, which neighbouring programs will want.
    """
    kind, count, registers = _access(size, 0)
    text = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    text += f"@wanted ld.global.L2::256B.{kind} {registers}, [${count}];"
    return _ptx(text, "r" * count, [pointer], _semantic, mask)


@builtin
def prefetch(pointer: Any, size: Any, _semantic: Any = None) -> None:
    """Starts to bring `size` bytes, a multiple of 16 or none, into L2."""
    _ptx("@wanted cp.async.bulk.prefetch.L2.global [$1], $2;", "r", [pointer, size], _semantic, size)


@builtin
def store_global(pointer: Any, values: Sequence[Any], mask: Any, size: int, _semantic: Any = None) -> None:
    kind, _, registers = _access(size, 2)
    _ptx(f"@wanted st.global.{kind} [$1], {registers};", "r", [pointer, *values], _semantic, mask)


@builtin
def load_shared(address: Any, size: int, dtype: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """The registers, of int32 or fp32, that hold 2 to 16 bytes."""
    kind, count, registers = _access(size, 0)
    results = ("f" if dtype == tl.float32 else "r") * count
    return _ptx(f"ld.shared.{kind} {registers}, [${count}];", results, [address], _semantic)


@builtin
def store_shared(address: Any, values: Sequence[Any], mask: Any, size: int, _semantic: Any = None) -> None:
    kind, _, registers = _access(size, 2)
    _ptx(f"@wanted st.shared.{kind} [$1], {registers};", "r", [address, *values], _semantic, mask)


@builtin
def ldmatrix(address: Any, count: int, transposed: bool, _semantic: Any = None) -> tuple[Any, ...]:
    """Loads `count` matrices of 8 x 8 16-bit values. Lane 8 i + j gives the address of matrix i's row j.

    Lane 4 g + t gets the elements 2 t and 2 t + 1 of each matrix's row g, or if `transposed`, of its column g.
    """
    shape = f"m8n8.x{count}{'.trans' * transposed}"
    text = f"ldmatrix.sync.aligned.{shape}.shared.b16 {{{numbered(0, count)}}}, [${count}];"
    return _ptx(text, "r" * count, [address], _semantic)


@builtin
def stmatrix(address: Any, values: Sequence[Any], mask: Any, _semantic: Any = None) -> None:
    """The counterpart of a transposed `ldmatrix`. A warp's lanes must agree on the mask."""
    count = len(values)
    text = f"@wanted stmatrix.sync.aligned.m8n8.x{count}.trans.shared.b16 [$1], {{{numbered(2, count)}}};"
    _ptx(text, "r", [address, *values], _semantic, mask)


@builtin
def mma(acc: Sequence[Any], a: Sequence[Any], b: Sequence[Any], dtype: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """acc + a @ b, for a of 16 x 16 and b of 16 x 8, in matrices of 8 x 8 as `ldmatrix` gives them.

    Those of `a` go down first, and those of `b` are transposed. Lane 4 g + t has the columns 2 t and 2 t + 1 of acc's
    row g, and then those of row g + 8.
    """
    kind = _kind(dtype)
    operands = ", ".join(f"{{{numbered(first, count)}}}" for first, count in ((0, 4), (8, 4), (12, 2), (4, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return _ptx(text, "ffff", [*acc, *a, *b], _semantic)


@builtin
def narrowed(low: Any, high: Any, dtype: Any, _semantic: Any = None) -> Any:
    """Rounds two fp32 values into one register."""
    return _ptx(f"cvt.rn.{_kind(dtype)}x2.f32 $0, $2, $1;", "r", [low, high], _semantic)[0]


@builtin
def widened(pair: Any, dtype: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """A register's two 16-bit values in fp32."""
    kind = _kind(dtype)
    text = f".reg .b16 low, high; mov.b32 {{low, high}}, $2; cvt.f32.{kind} $0, low; cvt.f32.{kind} $1, high;"
    return _ptx(text, "ff", [pair], _semantic)


@builtin
def zipped(first: Any, second: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """A register with the low halves of the two, and one with their high halves."""
    text = ".reg .b32 low; prmt.b32 low, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632; mov.b32 $0, low;"
    return _ptx(text, "rr", [first, second], _semantic)
