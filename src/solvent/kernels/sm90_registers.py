"""Works on the tensors that a Hopper warpgroup holds in registers: their layouts, conversions and stores."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin
from solvent.runtime.language import gl, tl


@builtin
def rectified(values: Any, slope: float, _semantic: Any = None) -> Any:
    """ReLU, or leaky ReLU with a slope up to 1, on pairs of 16-bit values.

    One 16-bit number is too coarse for the slope, so it is the sum of two. Both are positive, which keeps infinities.
    """
    kind, digits, words = ("f16", 11, "ee") if values.dtype == tl.float16 else ("bf16", 8, "ff")
    fraction, exponent = math.frexp(slope)
    high = math.ldexp(math.floor(fraction * 2**digits), exponent - digits)
    packed = struct.pack(f"<{words}", high, slope - high)
    first, second = (0x10001 * bits for bits in struct.unpack("<HH" if kind == "f16" else "<2xH2xH", packed))
    text = "mov.b32 low, 0;"
    if slope:
        text = f"mov.b32 factor, {second}; mul.{kind}x2 low, $1, factor;" if second else text
        text += f" mov.b32 factor, {first}; fma.rn.{kind}x2 low, $1, factor, low;"
    text = f"{{ .reg .b32 factor, low; {text} max.NaN.{kind}x2 $0, $1, low; }}"
    return gl.inline_asm_elementwise(text, "=r,r", [values], values.dtype, True, 2, _semantic=_semantic)


@builtin
def store_row_pairs(pointers: Any, piece: Any, mask: Any, _semantic: Any = None) -> None:
    """Stores an fp32 piece whose rows that are 8 apart are neighbours in memory, and are masked alike."""
    text = "{ .reg .pred live;\n"
    for i in range(2):
        text += f"setp.ne.u32 live, ${12 + i}, 0; @live st.global.v2.b32 [${4 + i}], {{${8 + i}, ${10 + i}}};\n"
    constraints = ",".join(["=r"] * 4 + ["l"] * 4 + ["r"] * 8)
    words = piece.to(tl.int32, bitcast=True, _semantic=_semantic)
    arguments = [pointers, words, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(text + "}", constraints, arguments, tl.int32, False, 4, _semantic=_semantic)


@builtin
def computed_here(values: Sequence[Any], natural: Any, _semantic: Any = None) -> Any:
    """Makes the assembler finish these tensors by now. A loop would change them if `natural` were negative."""
    each, types = values[0].type.numel // 128, [tensor.dtype for tensor in values]
    count = len(values) * each * types[0].primitive_bitwidth // 32
    text = (
        f'{{ .reg .b32 left; .reg .pred done; mov.b32 left, ${2 * count};\nagain: .pragma "nounroll";\n'
        "setp.ge.s32 done, left, 0; @done bra.uni end; add.s32 left, left, 1;\n"
        + "".join(f"not.b32 ${i}, ${i}; " for i in range(count))
        + "bra.uni again;\nend: }"
    )
    constraints = ",".join(["=r"] * count + [str(i) for i in range(count)] + ["r"] * each)
    arguments = [*values, natural]
    return tuple(gl.inline_asm_elementwise(text, constraints, arguments, types, False, each, _semantic=_semantic))


@builtin
def for_memory(piece: Any, rows_fastest: bool, vector: int, _semantic: Any = None) -> Any:
    """Changes a piece's layout so that a warp's accesses of `vector` elements are neighbours."""
    along = min(32, piece.type.shape[0 if rows_fastest else 1] // vector)
    sizes, lanes, warps, order = [1, vector], [32 // along, along], [4, 1], [1, 0]
    if rows_fastest:
        sizes, lanes, warps, order = sizes[::-1], lanes[::-1], warps[::-1], order[::-1]
    return gl.convert_layout(piece, gl.BlockedLayout(sizes, lanes, warps, order), _semantic=_semantic)


@builtin
def interleaved(even: Any, odd: Any, _semantic: Any = None) -> Any:
    """A piece that takes its columns from these two in turn."""
    rows, columns = even.type.shape
    return gl.reshape(gl.join(even, odd, _semantic=_semantic), [rows, 2 * columns], _semantic=_semantic)


@builtin
def widened(piece: Any, _semantic: Any = None) -> Any:
    """Converts 16-bit values to fp32 from their pairs. Otherwise the compiler rounds them singly, which is slow."""
    if piece.dtype == tl.float32:
        return piece
    text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    if piece.dtype == tl.float16:
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return gl.inline_asm_elementwise(text, "=r,=r,r", [piece], tl.float32, True, 2, _semantic=_semantic)


@builtin
def converted(values: Any, other: Any, _semantic: Any = None) -> Any:
    """Moves `values` between threads, to give them the layout of `other`."""
    return gl.convert_layout(values, other.type.layout, _semantic=_semantic)


@builtin
def like(values: Any, other: Any, _semantic: Any = None) -> Any:
    """Gives `values` the layout of `other`. The threads must hold them so already."""
    return gl.convert_layout(values, other.type.layout, assert_trivial=True, _semantic=_semantic)


@builtin
def thread_numbers(_semantic: Any = None) -> Any:
    """Each thread's number in its warpgroup."""
    return gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]), _semantic=_semantic)


@builtin
def indices(piece: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """The numbers of a piece's rows, and of its columns."""
    kind = piece.type
    return tuple(
        gl.arange(0, kind.shape[dim], gl.SliceLayout(1 - dim, kind.layout), _semantic=_semantic) for dim in (0, 1)
    )
