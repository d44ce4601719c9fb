"""The Hopper instructions that attention needs beside those of `sm90`: WGMMAs whose results feed other WGMMAs.

A matrix in registers is a tuple of pieces, each of 64 rows and 16 columns. Once rounded to 16 bits, a piece is WGMMA's
operand for one step of K. A matrix in shared memory is a row of TMA boxes, each 64 columns wide, with swizzled rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin, numbered
from solvent.kernels.sm90_wgmma import OPERAND_TYPES, matrix_descriptor, on_acc, wgmma_instruction
from solvent.runtime.language import gl, tl

PIECE = 16
BOX = 64
"""The columns of a TMA box, which make rows of 128 bytes."""
_EACH = 8
"""A thread's elements of a piece."""


@builtin
def start_scores(
    acc: Sequence[Any],
    a_address: Any,
    a_rows: int,
    b_address: Any,
    depth: int,
    dtype: Any,
    adds: bool = False,
    _semantic: Any = None,
) -> Any:
    """Starts a @ b.T over `depth` columns, and returns it. Only with `adds` does `acc` give more than the shape.

    a's boxes have `a_rows`, of which it takes 64. b's have a row for each column of the result.
    """
    columns, count = PIECE * len(acc), _EACH * len(acc)

    def text(names: list[str]) -> str:
        code = matrix_descriptor("a", 128, False, names[0], "1024", "0") + matrix_descriptor(
            "b", 128, False, names[1], "1024", "0"
        )
        code += ".reg .b32 low; wgmma.fence.sync.aligned;\n"
        for step in range(depth // PIECE):
            box, along = divmod(step, BOX // PIECE)
            code += (
                f"add.u32 low, a_low, {8 * a_rows * box + 2 * along}; mov.b64 a, {{low, a_high}}; "
                f"add.u32 low, b_low, {8 * columns * box + 2 * along}; mov.b64 b, {{low, b_high}};\n"
                f"{wgmma_instruction(columns, dtype)} {{{numbered(0, count)}}}, a, b, {int(adds or step > 0)}, "
                "1, 1, 0, 0;\n"
            )
        return code + "wgmma.commit_group.sync.aligned;"

    if adds:
        return on_acc(text, acc, [a_address, b_address], _semantic)
    code = "{\n" + text([f"${count}", f"${count + _EACH}"]) + "\n}"
    constraints = ",".join(["=f"] * count + ["r"] * 2 * _EACH)
    addresses = [_semantic.broadcast_impl_value(_semantic.to_tensor(a_address), acc[0])[0], b_address]
    types = [tl.float32] * len(acc)
    return tuple(gl.inline_asm_elementwise(code, constraints, addresses, types, False, _EACH, _semantic=_semantic))


@builtin
def start_weighted_sum(acc: Sequence[Any], a: Sequence[Any], b_address: Any, _semantic: Any = None) -> Any:
    """Starts acc += a @ b, where a is `rounded` pieces, and b's boxes have a row for each of a's columns."""
    count, instruction = _EACH * len(acc), wgmma_instruction(PIECE * len(acc), a[0].dtype)
    code = matrix_descriptor("b", 128, True, f"${2 * count + 4 * len(a)}", "1024", str(128 * PIECE * len(a)))
    code += ".reg .b32 low; wgmma.fence.sync.aligned;\n"
    for step in range(len(a)):
        code += (
            f"mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
            f"{instruction} {{{numbered(0, count)}}}, {{{numbered(2 * count + 4 * step, 4)}}}, b, 1, 1, 1, 1;\n"
        )
    code = "{\n" + code + "wgmma.commit_group.sync.aligned;\n}"
    constraints = ",".join(["=f"] * count + [str(i) for i in range(count)] + ["r"] * (4 * len(a) + _EACH))
    arguments, types = [*acc, *a, b_address], [tl.float32] * len(acc)
    return tuple(gl.inline_asm_elementwise(code, constraints, arguments, types, False, _EACH, _semantic=_semantic))


@builtin
def finished(pieces: Sequence[Any], pending: int, _semantic: Any = None) -> Any:
    """Waits for all products but the `pending` latest. Only the pieces that it returns are readable."""
    return on_acc(lambda _: f"wgmma.wait_group.sync.aligned {pending};", pieces, [], _semantic)


@builtin
def hidden(pieces: Sequence[Any], gaps: Any, are_before: bool, _semantic: Any = None) -> Any:
    """Sets the scores before each row's limit, or those from it on, to minus infinity.

    `gaps` is the limit less the column, for the first piece. The compiler would keep a register for each comparison.
    """

    def text(names: list[str]) -> str:
        code = ".reg .pred hide;\n"
        for i in range(_EACH * len(pieces)):  # a thread has pairs of columns, in each of two rows in turn
            gap, offset = f"${int(names[0][1:]) + (i & 2)}", i // 4 * 8 + i % 2
            code += f"setp.{'gt' if are_before else 'le'}.s32 hide, {gap}, {offset}; @hide mov.b32 ${i}, 0xff800000;\n"
        return code

    return on_acc(text, pieces, [gaps], _semantic)


@builtin
def rounded(pieces: Sequence[Any], dtype: Any, _semantic: Any = None) -> Any:
    """Rounds pieces to 16 bits, at this place in the program, which frees half of their registers."""
    text = f"cvt.rn.{OPERAND_TYPES[dtype.name]}x2.f32 $0, $2, $1;"
    return tuple(
        gl.inline_asm_elementwise(text, "=r,f,f", [piece], dtype, False, 2, _semantic=_semantic) for piece in pieces
    )


@builtin
def store_rows(pointers: Any, pieces: Sequence[Any], widths: Any, _semantic: Any = None) -> None:
    """Stores `rounded` pieces. `pointers` are those of the first, and `widths` how many columns its rows have.

    Neighbouring threads exchange words, so that a warp's store fills whole sectors. A width is a multiple of 8.
    """
    first = 4 + 2 * _EACH  # after a dummy result, the pointers and the widths
    code = (
        ".reg .b32 lane, sent, got, low, high, left; .reg .b64 at; .reg .pred odd, live;\n"
        "mov.u32 lane, %laneid; and.b32 lane, lane, 1; setp.ne.u32 odd, lane, 0;\n"
    )
    for half in range(2):  # a thread has two rows, and its third element is in the second
        code += f"mad.wide.u32 at, lane, 12, ${4 + 2 * half}; mad.lo.s32 left, lane, -8, ${4 + _EACH + 2 * half};\n"
        for i in range(len(pieces)):
            near, far = f"${first + 4 * i + half}", f"${first + 4 * i + half + 2}"
            code += (
                f"selp.b32 sent, {near}, {far}, odd; shfl.sync.bfly.b32 got, sent, 1, 31, -1; "
                f"selp.b32 low, got, {near}, odd; selp.b32 high, {far}, got, odd;\n"
                f"setp.gt.s32 live, left, {PIECE * i}; @live st.global.v2.b32 [at + {2 * PIECE * i}], {{low, high}};\n"
            )
    constraints = ",".join(["=r"] * 4 + ["l"] * _EACH + ["r"] * (_EACH + 4 * len(pieces)))
    arguments, dtype = [pointers.to(tl.int64, _semantic=_semantic), widths, *pieces], pieces[0].dtype
    gl.inline_asm_elementwise("{\n" + code + "}", constraints, arguments, dtype, False, _EACH, _semantic=_semantic)
