"""The persistent kernel's instructions, in inline PTX. Each tensor has one element for each thread.

A *strip* is 8 rows of 64 bytes of an operand of `mma.sync`. Lane 4 * r + q of a warp holds the q-th 16 bytes of row r,
as a *vector* of four 32-bit words. That is not the order of K that the instruction defines, but both operands share it.

A row that has not been written yet holds the sentinel: all ones, which is a NaN that `publish` never stores.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin
from solvent.runtime.language import tl

STRIP_ROWS, STRIP_BYTES = 8, 64
_SHAPES = {"fp16": "m16n8k16.row.col.f32.f16.f16", "bf16": "m16n8k16.row.col.f32.bf16.bf16"}
_TF32_SHAPE = "m16n8k8.row.col.f32.tf32.tf32"


def ptx(text: str, results: Sequence[Any], arguments: Sequence[Any], semantic: Any, tied: int = 0) -> tuple[Any, ...]:
    """Runs `text`, whose operands are the results and then the arguments. The first `tied` of both share registers."""
    arguments = [each.to(tl.int64, _semantic=semantic) if each.dtype.is_ptr() else each for each in arguments]
    arguments = [each.to(tl.int32, _semantic=semantic) if each.dtype.is_bool() else each for each in arguments]
    letters = ["l" if each.dtype.is_int64() else "r" for each in arguments]
    constraints = ["=&r"] * max(1, len(results)) + [*map(str, range(tied))] + letters[tied:]
    code, types = "{\n" + text + "\n}", list(results) or [tl.int32]
    return tuple(tl.inline_asm_elementwise(code, ",".join(constraints), arguments, types, False, 1, _semantic=semantic))


def _load(vector: int, address: int) -> str:
    words = ", ".join(f"${4 * vector + i}" for i in range(4))
    return f"ld.relaxed.gpu.global.v4.b32 {{{words}}}, [${address} + {STRIP_BYTES * vector}];\n"


@builtin
def load_weights(
    pointers: Any, first: Any, last: Any, vectors: int, step: int, _semantic: Any = None
) -> tuple[Any, ...]:
    """A thread's vectors of consecutive strips, from elements that lie `step` apart. fp32 is rounded to TF32.

    Elements before `first`, and from `last` on, are zeros.
    """
    size, words = pointers.dtype.element_ty.primitive_bitwidth // 8, 4 * vectors
    text = f".reg .pred live; .reg .b{8 * size} part<2>;\n"
    for word in range(words):
        for part in range(4 // size):
            at = (word // 4 * STRIP_BYTES + word % 4 * 4) // size + part
            text += f"setp.le.s32 live, ${words + 1}, {at}; setp.gt.and.s32 live, ${words + 2}, {at}, live; "
            text += f"mov.b{8 * size} part{part}, 0; "
            text += f"@live ld.global.b{8 * size} part{part}, [${words} + {at * step * size}];\n"
        text += f"mov.b32 ${word}, {{part0, part1}};\n" if size == 2 else f"cvt.rna.tf32.f32 ${word}, part0;\n"
    return ptx(text, [tl.int32] * words, [pointers, first, last], _semantic)


@builtin
def load_vectors(pointers: Any, vectors: int, _semantic: Any = None) -> tuple[Any, ...]:
    """Starts to load a thread's vectors of consecutive strips from L2."""
    return ptx("".join(_load(i, 4 * vectors) for i in range(vectors)), [tl.int32] * 4 * vectors, [pointers], _semantic)


@builtin
def await_vectors(words: Sequence[Any], pointers: Any, mask: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """Loads those vectors of `load_vectors` again that have an unwritten element, until the warp has none in `mask`."""
    vectors, is_16_bit = len(words) // 4, pointers.dtype.element_ty.primitive_bitwidth == 16
    larger = "max.u16x2" if is_16_bit else "max.u32"

    def is_unwritten(name: str) -> str:
        halves = f"prmt.b32 other, {name}, 0, 0x1032; {larger} {name}, {name}, other; " * is_16_bit
        return f"{halves}setp.eq.and.s32 missing, {name}, -1, live;\n"

    text = f".reg .pred live, missing; .reg .b32 other, all, most<{vectors}>;\n"
    text += f"setp.ne.u32 live, ${2 * len(words) + 1}, 0;\nagain: mov.b32 all, 0;\n"
    for i in range(vectors):
        text += f"{larger} most{i}, ${4 * i}, ${4 * i + 1}; {larger} most{i}, most{i}, ${4 * i + 2}; "
        text += f"{larger} most{i}, most{i}, ${4 * i + 3}; {larger} all, all, most{i};\n"
    text += is_unwritten("all") + "vote.sync.any.pred missing, missing, 0xffffffff; @!missing bra.uni done;\n"
    for i in range(vectors):
        text += is_unwritten(f"most{i}")
        text += f"@missing {_load(i, 2 * len(words))}"
    return ptx(text + "bra.uni again;\ndone:", [tl.int32] * len(words), [*words, pointers, mask], _semantic, len(words))


@builtin
def publish(pointers: Any, values: Any, mask: Any, _semantic: Any = None) -> None:
    """Rounds fp32 values, and stores them for other SMs. Rounding turns the sentinel into another NaN."""
    kind = pointers.dtype.element_ty.name
    if kind == "fp32":
        text = ".reg .b32 bits; cvt.rna.tf32.f32 bits, $2; and.b32 bits, bits, 0xffffe000;\n"
    else:
        text = f".reg .b16 bits; cvt.rn.{kind.replace('fp', 'f')}.f32 bits, $2;\n"
    text += ".reg .pred live; setp.ne.u32 live, $3, 0;\n"
    text += f"@live st.relaxed.gpu.global.b{32 if kind == 'fp32' else 16} [$1], bits;"
    ptx(text, [], [pointers, values, mask], _semantic)


@builtin
def prefetch(pointers: Any, mask: Any, _semantic: Any = None) -> None:
    """Brings a sector into L2."""
    text = ".reg .pred live; setp.ne.u32 live, $2, 0; @live prefetch.global.L2 [$1];"
    ptx(text, [], [pointers, mask], _semantic)


@builtin
def multiply(
    acc: Sequence[Any], weights: Sequence[Any], first: int, words: Sequence[Any], dtype: Any, _semantic: Any = None
) -> tuple[Any, ...]:
    """Adds the products of strips of weights with a row of strips of samples.

    `words` has a vector for each 64 bytes of K, from the `first` on, and `weights` has each strip's words. `acc` has
    two sums for each strip: lane 4 * r + q has those of row r with the samples 2 * q and 2 * q + 1.

    An MMA takes two strips and half a vector. A last strip without a partner takes its own other half instead.
    """
    strips, vectors = len(acc) // 2, len(words) // 4
    factors = [word for i in range(first, first + vectors) for strip in weights for word in strip[4 * i : 4 * i + 4]]
    first_weight, first_word = 2 * len(acc), 2 * len(acc) + len(factors)
    instruction = f"mma.sync.aligned.{_SHAPES.get(dtype.name, _TF32_SHAPE)}.f32"
    # Few strips get a second set of sums, as each MMA would otherwise wait for the one before.
    apart = range(0 if strips < 4 else strips // 2 * 2, strips)
    text = f".reg .b32 second<{2 * strips + 2}>, unused<2>;\nmov.b32 unused0, 0; mov.b32 unused1, 0;\n"
    text += "".join(f"mov.b32 second{i}, 0;\n" for i in range(2 * strips + 2))
    for vector, half, strip in itertools.product(range(vectors), range(2), range(0, strips, 2)):
        at = first_weight + 4 * (vector * strips + strip)
        a = at + 2 * half, at + 4 + 2 * half, at + 2 * half + 1, at + 4 + 2 * half + 1
        sums = [f"{'second' if half and strip in apart else '$'}{2 * strip + i}" for i in range(4)]
        if strip == strips - 1:
            a, sums = (at, at + 2, at + 1, at + 3), sums[2:] + sums[:2] if half else [*sums[:2], "unused0", "unused1"]
        b = first_word + 4 * vector + 2 * half
        c = "{" + ", ".join(sums) + "}"
        text += f"{instruction} {c}, {{{', '.join(f'${i}' for i in a)}}}, {{${b}, ${b + 1}}}, {c};\n"
    text += "".join(f"add.f32 ${i}, ${i}, second{i};\n" for strip in apart for i in (2 * strip, 2 * strip + 1))
    return ptx(text, [tl.float32] * len(acc), [*acc, *factors, *words], _semantic, len(acc))


@builtin
def is_among_first(threads: int, _semantic: Any = None) -> Any:
    """A scalar that is not zero in the program's first warps. A branch on it must hold no barrier."""
    text = f".reg .b32 thread; mov.u32 thread, %tid.x; set.lt.u32.u32 thread, thread, {threads};\n"
    return ptx(text + "shfl.sync.idx.b32 $0, thread, 0, 31, 0xffffffff;", [tl.int32], [], _semantic)[0]


@builtin
def pause(cycles: Any, _semantic: Any = None) -> None:
    """Spins, as `nanosleep` is far coarser."""
    text = (
        ".reg .b32 start, now; .reg .pred early; mov.u32 start, %clock;\n"
        "again: mov.u32 now, %clock; sub.u32 now, now, start; setp.lt.u32 early, now, $1; @early bra.uni again;"
    )
    ptx(text, [], [cycles.to(tl.int32, _semantic=_semantic)], _semantic)


@builtin
def shared_memory(size: int, _semantic: Any = None) -> Any:
    """The address of `size` bytes of static shared memory."""
    text = f".shared .align 16 .b8 sums[{size}]; mov.u32 $0, sums;"
    return ptx(text, [tl.int32], [], _semantic)[0]


@builtin
def store_sums(addresses: Any, acc: Sequence[Any], _semantic: Any = None) -> None:
    """Stores each strip's two sums in shared memory, 64 bytes after those of the strip before."""
    text = "".join(f"st.shared.v2.b32 [$1 + {32 * i}], {{${2 + i}, ${3 + i}}};\n" for i in range(0, len(acc), 2))
    ptx(text, [], [addresses, *acc], _semantic)


@builtin
def load_sum(addresses: Any, count: int, stride: int, _semantic: Any = None) -> Any:
    """Adds up a power of two of fp32 numbers in shared memory, `stride` bytes apart, in a fixed order."""
    text = f".reg .f32 term<{count}>;\n" + "".join(
        f"ld.shared.f32 term{i}, [$1 + {stride * i}];\n" for i in range(count)
    )
    for width in (1 << level for level in range(count.bit_length() - 1)):
        text += "".join(f"add.f32 term{i}, term{i}, term{i + width};\n" for i in range(0, count, 2 * width))
    return ptx(text + "mov.b32 $0, term0;", [tl.float32], [addresses], _semantic)[0]
