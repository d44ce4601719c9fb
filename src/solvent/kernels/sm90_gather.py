"""Hopper instructions for operands that TMA cannot bring: rows at any alignment, and WGMMA's A from registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin, numbered, run_ptx
from solvent.kernels.sm90_wgmma import DEPTH_BYTES, Matrix, matrix_descriptor, on_acc, wgmma_instruction
from solvent.runtime.language import gl, tl


def _each(text: str, constraints: str, arguments: Sequence[Any], semantic: Any) -> None:
    """Runs `text` for each element of the arguments, which count from $1."""
    gl.inline_asm_elementwise(f"{{ {text} }}", f"=r,{constraints}", arguments, tl.int32, False, 1, _semantic=semantic)


@builtin
def load_vectors(addresses: Any, pointers: Any, exists: Any, mask: Any, _semantic: Any = None) -> None:
    """Where the mask is true, starts to fill 16 bytes of shared memory: from the pointer if it `exists`, else zeros."""
    text = (
        ".reg .pred absent, live; setp.eq.u32 absent, $3, 0; setp.ne.u32 live, $4, 0;\n"
        "@live cp.async.cg.shared.global [$1], [$2], 16, absent;"
    )
    flags = [flag.to(tl.int32, _semantic=_semantic) for flag in (exists, mask)]
    _each(text, "r,l,r,r", [addresses, pointers, *flags], _semantic)


@builtin
def arrive_when_loaded(barrier: Any, _semantic: Any = None) -> None:
    """Each thread arrives once its `load_vectors` have landed."""
    run_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", [barrier], _semantic)


@builtin
def store_elements(addresses: Any, piece: Any, in_pairs: bool, _semantic: Any = None) -> None:
    """Stores each value of a piece at its own address. `in_pairs`, rows that are 8 apart are aligned neighbours."""
    bits = piece.dtype.primitive_bitwidth
    if not in_pairs:
        _each(f"st.shared.b{bits} [$1], $2;", "r,r" if bits == 32 else "r,h", [addresses, piece], _semantic)
        return
    text = "st.shared.v2.b32 [$4], {$8, $10}; st.shared.v2.b32 [$5], {$9, $11};"
    if bits == 16:
        text = "{ .reg .b32 pair; prmt.b32 pair, $8, $9, 0x5410; st.shared.b32 [$4], pair;\n"
        text += "prmt.b32 pair, $8, $9, 0x7632; st.shared.b32 [$5], pair; }"
    constraints = ",".join(["=r"] * 4 + ["r"] * (4 + bits // 8))
    gl.inline_asm_elementwise(text, constraints, [addresses, piece], tl.int32, False, 4, _semantic=_semantic)


@builtin
def copy_out(pointers: Any, addresses: Any, mask: Any, size: int, _semantic: Any = None) -> None:
    """Where the mask is true, copies 2, 4 or 8 bytes from shared memory to each pointer."""
    text = (
        ".reg .b32 low, high; .reg .pred live; setp.ne.u32 live, $3, 0;\n"
        "mov.b32 low, 0; mov.b32 high, 0;\n"  # or their old values would stay alive
    )
    kind, values = ("v2.b32", "{low, high}") if size == 8 else (f"b{8 * size}", "low")
    text += f"@live ld.shared.{kind} {values}, [$2]; @live st.global.{kind} [$1], {values};"
    _each(text, "l,r,r", [pointers, addresses, mask.to(tl.int32, _semantic=_semantic)], _semantic)


@builtin
def store_runs(pointers: Any, sizes: Any, addresses: Any, _semantic: Any = None) -> None:
    """`sm90.store_run` for each element whose size is positive."""
    text = ".reg .pred live; setp.gt.s32 live, $2, 0; @live cp.async.bulk.global.shared::cta.bulk_group [$1], [$3], $2;"
    _each(text, "l,r,r", [pointers, sizes, addresses], _semantic)


@builtin
def gathered_wgmma(
    acc: Sequence[Any],
    addresses: Sequence[Any],
    masks: Sequence[Any],
    offsets: Sequence[Any],
    b_address: Any,
    b: Sequence[Any],
    depth: int,
    dtype: Any,
    at_once: int,
    _semantic: Any = None,
) -> tuple[Any, ...]:
    """Computes acc += a @ b over `depth` terms of K, and waits for it. Each element of a is read from its own address.

    `addresses` and `masks` have a tensor for each block of 64 rows, laid out like a piece. A row whose
    mask is 0 counts as zero. The first 8 columns hold 8 terms, and each next 8 lie at one of the `offsets` from them.
    In TF32 they come in the order 0, 4, 1, 5, 2, 6, 3, 7. The operands of `at_once` instructions are read together.
    Without `masks`, rows that are 8 apart must be aligned neighbours, which one access reads.
    """
    right, blocks, size = Matrix(*b), len(addresses), dtype.primitive_bitwidth // 8
    columns, steps = acc[0].type.shape[1] * len(acc) // blocks, depth * size // DEPTH_BYTES
    flags = "1, 1, 1" + f", {int(right.transposed)}" * (size == 2)

    def fragment(name: str, shifts: Sequence[str], step: int, first_address: int, first_mask: int) -> str:
        code = ""
        for i in range(4):  # the registers go down the rows first
            address, mask = first_address + 2 * (i % 2), first_mask + 2 * (i % 2)
            code += f"setp.ne.u32 live, ${mask}, 0; "
            if size == 4:
                code += f"add.u32 at, {shifts[step]}, ${address + i // 2}; ld.shared.b32 first, [at]; "
                code += f"selp.b32 {name}{i}, first, 0, live;\n"
                continue
            for half, register in enumerate(("first", "second")):
                code += f"add.u32 at, {shifts[2 * step + i // 2]}, ${address + half}; "
                code += f"ld.shared.u16 {register}, [at]; "
            code += f"selp.b32 at, 0x5410, 0x2222, live; prmt.b32 {name}{i}, first, second, at;\n"
        return code

    def paired_fragment(name: str, shifts: Sequence[str], step: int, first_address: int, _: int) -> str:
        code = ""
        for i in range(2):
            if size == 4:
                code += f"add.u32 at, {shifts[step]}, ${first_address + i}; "
                code += f"ld.shared.v2.b32 {{{name}{2 * i}, {name}{2 * i + 1}}}, [at];\n"
                continue
            for half, register in enumerate(("first", "second")):
                code += f"add.u32 at, {shifts[2 * step + i]}, ${first_address + half}; ld.shared.b32 {register}, [at]; "
            code += (
                f"prmt.b32 {name}{2 * i}, first, second, 0x5410; prmt.b32 {name}{2 * i + 1}, first, second, 0x7632;\n"
            )
        return code

    def text(names: list[str]) -> str:
        firsts, shifts = [int(name[1:]) for name in names[3:]], ["0", *names[3 + blocks + len(masks) :]]
        code = matrix_descriptor("b", right.row_bytes, right.transposed, *names[:3])
        code += ".reg .b32 low, at, first, second; .reg .pred live;\n"
        products = list(itertools.product(range(steps), range(blocks)))
        for first in range(0, len(products), at_once):
            multiply = "wgmma.fence.sync.aligned;\n"
            for step, block in products[first : first + at_once]:
                name = f"a{step}_{block}_"
                code += f".reg .b32 {name}<4>;\n" + (fragment if masks else paired_fragment)(
                    name, shifts, step, firsts[block], firsts[blocks * bool(masks) + block]
                )
                multiply += (
                    f"mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
                    f"{wgmma_instruction(columns, dtype)} {{{numbered(block * columns // 2, columns // 2)}}}, "
                    f"{{{', '.join(f'{name}{i}' for i in range(4))}}}, b, {flags};\n"
                )
            code += multiply
        return code + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    operands = [b_address, right.group_stride, right.block_stride, *addresses, *masks, *offsets]
    return on_acc(text, acc, operands, _semantic)  # type: ignore[no-any-return]
