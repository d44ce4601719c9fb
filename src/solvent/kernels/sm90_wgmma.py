"""Hopper's matrix instruction, WGMMA, with its accumulators and its operands' descriptors.

Gluon's own takes only tiles that are powers of two, whole and aligned. Convolution needs tiles of 192 pixels, and MMAs
that start at any pixel of a loaded patch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from solvent.kernels.ptx import builtin, numbered
from solvent.runtime.dtypes import DATA_TYPES
from solvent.runtime.language import gl, tl
from solvent.runtime.launch import Integer

ROWS = 64
"""The M of one WGMMA, and the rows of each piece of its accumulator."""
DEPTH_BYTES = 32
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
OPERAND_TYPES = {row.pointer: row.mma for row in DATA_TYPES.values()}


class Matrix(NamedTuple):
    """How an operand of `wgmma` lies in shared memory: in swizzled rows, as TMA leaves them."""

    row_bytes: Integer
    transposed: Integer
    """Whether K runs across rows instead of along them."""
    group_stride: Integer
    """Bytes from one group of eight rows to the next."""
    block_stride: Integer
    """If transposed, the bytes from a row to its continuation."""


@builtin
def zeros(pieces: int, columns: int, _semantic: Any = None) -> tuple[Any, ...]:
    """A warpgroup's fp32 accumulators, in pieces because a tensor's sizes must be powers of two."""
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])
    return tuple(gl.full([ROWS, columns], 0.0, tl.float32, layout, _semantic=_semantic) for _ in range(pieces))


def on_acc(text: Callable[[list[str]], str], acc: Sequence[Any], scalars: Sequence[Any], semantic: Any) -> Any:
    """Runs PTX that changes `acc` in place. They are its first operands, and `text` is given the scalars' names."""
    each = acc[0].type.numel // 128
    count = each * len(acc)
    names = [f"${2 * count + each * i}" for i in range(len(scalars))]  # each is repeated for every element
    constraints = ",".join(["=f"] * count + [str(i) for i in range(count)] + ["r"] * each * len(scalars))
    code, types = "{\n" + text(names) + "\n}", [tl.float32] * len(acc)
    arguments = [*acc, *scalars]
    return tuple(gl.inline_asm_elementwise(code, constraints, arguments, types, False, each, _semantic=semantic))


def matrix_descriptor(name: str, row_bytes: int, transposed: bool, address: str, group: str, block: str) -> str:
    """Makes the two halves of a matrix descriptor, and what 32 more bytes of K add to the lower.

    The address loses its upper bits, which hold the program's rank in a cluster.
    """
    return (
        f".reg .b32 {name}_low, {name}_high, {name}_step; .reg .b64 {name};\n"
        f"bfe.u32 {name}_low, {address}, 4, 14; mad.lo.u32 {name}_low, {block}, 4096, {name}_low;\n"
        f"shr.u32 {name}_high, {group}, 4; "
        + (f"shl.b32 {name}_step, {name}_high, 1; " if transposed else f"mov.u32 {name}_step, 2; ")
        + f"or.b32 {name}_high, {name}_high, {_SWIZZLE_CODES[row_bytes] << 30};\n"
    )


def wgmma_instruction(columns: int, dtype: Any) -> str:
    kind, depth = OPERAND_TYPES[dtype.name], 8 * DEPTH_BYTES // dtype.primitive_bitwidth
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind}"


@builtin
def wgmma(
    acc: Sequence[Any],
    a_address: Any,
    a: Sequence[Any],
    b_address: Any,
    b: Sequence[Any],
    blocks: int,
    depth: int,
    dtype: Any,
    skipped: int = 0,
    _semantic: Any = None,
) -> tuple[Any, ...]:
    """Starts acc += a @ b over `depth` terms of K, then waits until the WGMMA before it has read its operands.

    `a` and `b` are each a `Matrix`. `a` has `blocks` of 64 rows, one after another, and `acc` has its pieces in that
    order. If a's rows are too short for K, it goes on in the 64 after them. Only `wgmma_wait` makes `acc` readable.
    The first `skipped` terms are left out.
    """
    left, right = Matrix(*a), Matrix(*b)
    size = dtype.primitive_bitwidth // 8
    columns = acc[0].type.shape[1] * len(acc) // blocks
    instruction = wgmma_instruction(columns, dtype)
    flags = "1, 1, 1" + f", {int(left.transposed)}, {int(right.transposed)}" * (size == 2)

    def text(names: list[str]) -> str:
        code = matrix_descriptor("a", left.row_bytes, left.transposed, *names[:3])
        code += matrix_descriptor("b", right.row_bytes, right.transposed, *names[3:])
        code += ".reg .b32 low; wgmma.fence.sync.aligned;\n"
        for step, block in itertools.product(
            range(skipped * size // DEPTH_BYTES, depth * size // DEPTH_BYTES), range(blocks)
        ):
            tile, along = (0, step) if left.transposed else divmod(step, left.row_bytes // DEPTH_BYTES)
            start = ROWS * (block * depth * size + tile * left.row_bytes)
            code += (
                f"mad.lo.u32 low, a_step, {along}, a_low; add.u32 low, low, {start // 16}; "
                f"mov.b64 a, {{low, a_high}}; mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
                f"{instruction} {{{numbered(block * columns // 2, columns // 2)}}}, a, b, {flags};\n"
            )
        return code + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"

    scalars = [a_address, left.group_stride, left.block_stride, b_address, right.group_stride, right.block_stride]
    return on_acc(text, acc, scalars, _semantic)  # type: ignore[no-any-return]


@builtin
def wgmma_through_registers(
    acc: Sequence[Any],
    a_addresses: Sequence[Any],
    term_bytes: int,
    is_swizzled: bool,
    b_address: Any,
    _semantic: Any = None,
) -> Any:
    """Computes acc += a @ b over 32 terms in TF32, where a's terms lie `term_bytes` apart. b has rows of 128 bytes.

    WGMMA cannot read such an a, so the threads load it. For each block of 64 rows, `a_addresses` has a piece with the
    address of each row's term `column // 2`. If a `is_swizzled`, rows that are 8 apart must be neighbours in memory.

    It waits for the result. With registers still in use at a loop's end, the assembler would wait for every WGMMA.
    """
    blocks = len(a_addresses)
    columns = acc[0].type.shape[1] * len(acc) // blocks

    def text(names: list[str]) -> str:
        loads = f".reg .b32 low, later, a<{16 * blocks}>;\n"
        starts = matrix_descriptor("b", 128, False, names[-1], "1024", "0") + "wgmma.fence.sync.aligned;\n"
        for i, (step, block) in enumerate(itertools.product(range(4), range(blocks))):
            a, upper = [f"a{4 * i + part}" for part in range(4)], names[block]
            lower, first, second = f"${int(upper[1:]) + 2}", 8 * step * term_bytes, (8 * step + 4) * term_bytes
            if is_swizzled:
                loads += f"ld.shared.v2.b32 {{{a[0]}, {a[1]}}}, [{upper} + {first}]; "
                loads += f"xor.b32 later, {upper}, {term_bytes // 2}; "
                loads += f"ld.shared.v2.b32 {{{a[2]}, {a[3]}}}, [later + {second}];\n"
            else:
                for name, (offset, row) in zip(a, itertools.product((first, second), (upper, lower)), strict=True):
                    loads += f"ld.shared.b32 {name}, [{row} + {offset}];\n"
            starts += (
                f"mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
                f"wgmma.mma_async.sync.aligned.m64n{columns}k8.f32.tf32.tf32 "
                f"{{{numbered(block * columns // 2, columns // 2)}}}, {{{', '.join(a)}}}, b, 1, 1, 1;\n"
            )
        return loads + starts + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return on_acc(text, acc, [*a_addresses, b_address], _semantic)


@builtin
def wgmma_of_words(
    acc: Sequence[Any],
    addresses: Sequence[Any],
    masks: Sequence[Any],
    across_rows: bool,
    b_address: Any,
    b: Sequence[Any],
    blocks: int,
    dtype: Any,
    _semantic: Any = None,
) -> Any:
    """Computes acc += a @ b, where threads load each 32-bit word of a from its own address, and keep its `masks` bits.

    Both have a tensor like a piece for each step of K and, within that, each block of 64 rows. The first 8 columns
    are a row's words, in the order 0, 4, 1, 5, 2, 6, 3, 7. With `across_rows`, a word holds one term of two rows that
    are 8 apart: the upper row's addresses give terms 0 to 7, and the lower's 8 to 15. It waits for the result.
    """
    right, size, kind = Matrix(*b), dtype.primitive_bitwidth // 8, OPERAND_TYPES[dtype.name]
    columns = acc[0].type.shape[1] * len(acc) // blocks
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{DEPTH_BYTES // size}.f32.{kind}.{kind}"
    flags = "1, 1, 1" + f", {int(right.transposed)}" * (size == 2)

    def text(names: list[str]) -> str:
        loads = f".reg .b32 low, word<{4 * len(masks)}>, a<{4 * len(masks)}>;\n"
        starts = matrix_descriptor("b", right.row_bytes, right.transposed, *names[:3]) + "wgmma.fence.sync.aligned;\n"
        for i, (address, mask) in enumerate(zip(names[3:], names[3 + len(masks) :], strict=False)):
            (step, block), words = divmod(i, blocks), [f"word{4 * i + part}" for part in range(4)]
            for part, word in enumerate(words):
                loads += f"ld.shared.b32 {word}, [${int(address[1:]) + part}]; "
                loads += f"and.b32 {word}, {word}, ${int(mask[1:]) + part};\n"
            a = [words[0], words[2], words[1], words[3]]
            for part in range(4 * across_rows):
                a[part] = f"a{4 * i + part}"
                loads += f"prmt.b32 {a[part]}, {words[part & 2]}, {words[part | 1]}, {(0x5410, 0x7632)[part % 2]};\n"
            starts += (
                f"mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
                f"{instruction} {{{numbered(block * columns // 2, columns // 2)}}}, {{{', '.join(a)}}}, b, {flags};\n"
            )
        return loads + starts + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return on_acc(text, acc, [b_address, right.group_stride, right.block_stride, *addresses, *masks], _semantic)


@builtin
def wgmma_unaligned(
    acc: Sequence[Any],
    a_address: Any,
    a_offsets: Sequence[Any],
    first: Any,
    end: Any,
    b_address: Any,
    depth: int,
    dtype: Any,
    _semantic: Any = None,
) -> Any:
    """Computes acc += a @ b over up to 64 terms of 16 bits, where each row of a may start at any element.

    WGMMA cannot read such an a, so the threads load it. They clear its terms before `first`, which is at most 16, and
    from `end`. For each block of 64 rows, `a_offsets` has a tensor like a piece, with the offsets of a's first terms.
    b has swizzled rows of 128 bytes. It waits for the result, as WGMMA reads the registers until then.
    """
    blocks, kind = len(a_offsets), OPERAND_TYPES[dtype.name]
    columns = acc[0].type.shape[1] * len(acc) // blocks

    def text(names: list[str]) -> str:
        code = matrix_descriptor("b", 128, False, names[3], "1024", "0")
        code += (
            f".reg .b32 low, term, at, bits, next, mask<8>, a<{16 * blocks}>; .reg .pred odd;\n"
            "mov.u32 term, %laneid; and.b32 term, term, 3; shl.b32 term, term, 1;\n"
            f"sub.s32 bits, term, {names[2]}; shl.b32 bits, bits, 4;\n"
        )
        for i in range(depth // 8):  # a shift by 32 or more gives 0
            code += f"add.s32 low, bits, {128 * i + 32}; max.s32 low, low, 0; shr.u32 mask{i}, 0xffffffff, low;\n"
        for i in range(2):
            code += f"sub.s32 low, {names[1]}, term; mad.lo.s32 low, low, 16, {-128 * i}; max.s32 low, low, 0;\n"
            code += f"shl.b32 low, 0xffffffff, low; and.b32 mask{i}, mask{i}, low;\n"
        for block in range(blocks):
            for half in range(2):  # a thread has two rows, and its third element is in the second
                code += f"add.u32 at, {names[0]}, ${int(names[4 + block][1:]) + 2 * half}; shl.b32 bits, at, 3;\n"
                code += "and.b32 low, at, 2; setp.ne.u32 odd, low, 0; and.b32 at, at, -4;\n"
                for i in range(depth // 8):
                    a = f"a{16 * block + 2 * i + half}"
                    code += f"ld.shared.b32 {a}, [at + {16 * i}]; mov.b32 next, 0; "
                    code += f"@odd ld.shared.b32 next, [at + {16 * i + 4}];\n"
                    code += f"shf.r.wrap.b32 {a}, {a}, next, bits; and.b32 {a}, {a}, mask{i};\n"
            code += "wgmma.fence.sync.aligned;\n"
            for step in range(depth // 16):
                a = ", ".join(f"a{16 * block + 4 * step + part}" for part in range(4))
                code += (
                    f"add.u32 low, b_low, {2 * step}; mov.b64 b, {{low, b_high}};\n"
                    f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
                    f"{{{numbered(block * columns // 2, columns // 2)}}}, {{{a}}}, b, 1, 1, 1, 0;\n"
                )
        return code + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return on_acc(text, acc, [a_address, first, end, b_address, *a_offsets], _semantic)


@builtin
def wgmma_wait(acc: Sequence[Any], _semantic: Any = None) -> Any:
    """Waits for the last WGMMA."""
    return on_acc(lambda _: "wgmma.wait_group.sync.aligned 0;", acc, [], _semantic)
