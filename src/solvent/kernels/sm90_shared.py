"""Hopper instructions by which threads read, write and transpose shared memory, which plain integers address."""

from __future__ import annotations

from typing import Any

from solvent.kernels.ptx import builtin, numbered, run_ptx
from solvent.runtime.language import gl, tl


@builtin
def fill_ones(address: Any, size: int, dtype: Any, _semantic: Any = None) -> None:
    """Fills up to 512 bytes of shared memory with 16-bit ones."""
    text = (
        ".reg .b32 thread, at; .reg .pred mine; mov.u32 thread, %tid.x;\n"
        f"mad.lo.u32 at, thread, 4, $1; setp.lt.u32 mine, thread, {size // 4};\n"
        f"@mine st.shared.b32 [at], {0x10001 * (0x3C00 if dtype == tl.float16 else 0x3F80)};"
    )
    run_ptx(text, [address], _semantic)


@builtin
def transpose(address: Any, squares: Any, row_bytes: int, _semantic: Any = None) -> None:
    """Transposes squares of 16-bit elements in place. Each is one TMA box, and two warps take them alternately."""
    side = row_bytes // 32  # in blocks of 16 by 16, which change places with their mirror images
    blocks = [block for i in range(side) for j in range(i) for block in ((i, j), (j, i))]
    blocks += [(i, i) for i in range(side)]
    text = (
        ".reg .b32 lane, row, low, high, mix, from, to, at, square, v<16>; .reg .pred done;\n"
        "mov.u32 lane, %tid.x; and.b32 row, lane, 7; bfe.u32 low, lane, 3, 1; bfe.u32 high, lane, 4, 1;\n"
        f"bfe.u32 square, lane, 5, 1; div.u32 mix, row, {128 // row_bytes};\n"
    )
    for name, down, across in (("from", "low", "high"), ("to", "high", "low")):
        text += (
            f"mad.lo.u32 {name}, {down}, 8, row; mul.lo.u32 {name}, {name}, {row_bytes}; "
            f"xor.b32 at, {across}, mix; mad.lo.u32 {name}, at, 16, {name}; "
            f"mad.lo.u32 {name}, square, {row_bytes**2 // 2}, {name}; add.u32 {name}, {name}, $1;\n"
        )
    text += "next: setp.ge.u32 done, square, $2; @done bra.uni end;\n"
    for first in range(0, len(blocks), 4):
        loads = stores = ""
        for n, (i, j) in enumerate(blocks[first : first + 4]):
            values = ", ".join(f"v{4 * n + part}" for part in range(4))
            loads += f"xor.b32 at, from, {32 * j}; "
            loads += f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{values}}}, [at + {16 * i * row_bytes}];\n"
            stores += f"xor.b32 at, to, {32 * i}; "
            stores += f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [at + {16 * j * row_bytes}], {{{values}}};\n"
        text += loads + stores
    text += f"add.u32 from, from, {row_bytes**2}; add.u32 to, to, {row_bytes**2}; add.u32 square, square, 2;\n"
    run_ptx(text + "bra.uni next;\nend:", [address, squares], _semantic)


@builtin
def transpose_words(address: Any, squares: int, _semantic: Any = None) -> None:
    """Like `transpose`, for squares of 32 by 32 elements of 32 bits.

    A lane loads four neighbours in a row, which `stmatrix` puts into four rows. Each quad of lanes goes through the
    rows in another order, so that neither access has a bank conflict.
    """
    text = (
        ".reg .b32 lane, quad, row, mix, from, to, at, start, square, v<32>; .reg .pred done;\n"
        "mov.u32 lane, %tid.x; bfe.u32 square, lane, 5, 1;\n"
    )
    for name, quad_bit, row_bit in (("from", 2, 0), ("to", 0, 3)):
        text += (
            f"bfe.u32 quad, lane, {quad_bit}, 3; bfe.u32 row, lane, {row_bit}, 2; mad.lo.u32 row, quad, 4, row;\n"
            f"and.b32 mix, row, 7; xor.b32 mix, mix, quad; mad.lo.u32 {name}, row, 8, mix;\n"
            f"shl.b32 {name}, {name}, 4;\n"
        )
    text += "mad.lo.u32 start, square, 4096, $1;\n"
    text += f'next: .pragma "nounroll"; setp.ge.u32 done, square, {squares}; @done bra.uni end;\n'
    loads = stores = ""
    for i in range(8):
        values = ", ".join(f"v{4 * i + part}" for part in range(4))
        loads += f"xor.b32 at, from, {512 * i + 64 * (i & 1)}; add.u32 at, at, start; "
        loads += f"ld.shared.v4.b32 {{{values}}}, [at];\n"
        stores += f"add.u32 at, to, start; xor.b32 at, at, {16 * i}; "
        stores += f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [at], {{{values}}};\n"
    text += loads + stores + "add.u32 start, start, 8192; add.u32 square, square, 2;\n"
    run_ptx(text + "bra.uni next;\nend:", [address], _semantic)


@builtin
def copy_transposed(sources: Any, targets: Any, _semantic: Any = None) -> None:
    """Copies squares of 8 by 8 16-bit elements within shared memory, and transposes them.

    The addresses come as from `stage_indices` with one lane to a row. Eight lanes give those of one square's rows.
    """
    count, loads, stores = sources.type.shape[1], "", ""
    for i in range(count):
        values = ", ".join(f"v{4 * i + part}" for part in range(4))
        loads += f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{{values}}}, [${count + i}];\n"
        stores += f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [${2 * count + i}], {{{values}}};\n"
    text, constraints = f"{{ .reg .b32 v<{4 * count}>;\n{loads}{stores}}}", ",".join(["=r"] * count + ["r"] * 2 * count)
    gl.inline_asm_elementwise(text, constraints, [sources, targets], tl.int32, False, count, _semantic=_semantic)


@builtin
def stage_indices(
    rows: int, columns: int, vector: int, lanes: int, warps: int, _semantic: Any = None
) -> tuple[Any, ...]:
    """The rows and columns of a tile in shared memory that `warps` access: `lanes` to a row, a `vector` at a time."""
    across = max(1, lanes // 32)
    layout = gl.BlockedLayout([1, vector], [32 * across // lanes, lanes // across], [warps // across, across], [1, 0])
    sizes = enumerate((rows, columns))
    return tuple(gl.arange(0, size, gl.SliceLayout(1 - dim, layout), _semantic=_semantic) for dim, size in sizes)


@builtin
def swizzled(offsets: Any, row_bytes: int, _semantic: Any = None) -> Any:
    """Where TMA puts the bytes at these offsets of a box."""
    text = f"{{ .reg .b32 mix; shr.u32 mix, $1, 3; and.b32 mix, mix, {row_bytes - 16}; xor.b32 $0, $1, mix; }}"
    return gl.inline_asm_elementwise(text, "=r,r", [offsets], tl.int32, True, 1, _semantic=_semantic)


def _words(dtype: Any, vector: int) -> tuple[str, int, str]:
    """The type of one access to `vector` elements, the number of its registers, and their constraint."""
    bits = vector * dtype.primitive_bitwidth
    return (f"v{bits // 32}.b32", bits // 32, "r") if bits > 32 else (f"b{bits}", 1, "r" if bits == 32 else "h")


@builtin
def load_shared(addresses: Any, dtype: Any, vector: int = 0, _semantic: Any = None) -> Any:
    """Loads from shared memory, `vector` of a thread's elements at a time, from the address of the first of them.

    By default that is the vector of `stage_indices`.
    """
    vector = vector or addresses.type.layout.size_per_thread[1]
    kind, words, register = _words(dtype, vector)
    text = f"ld.shared.{kind} {{{numbered(0, words)}}}, [${words}];"
    constraints = ",".join([f"={register}"] * words + ["r"] * vector)
    return gl.inline_asm_elementwise(text, constraints, [addresses], dtype, False, vector, _semantic=_semantic)


@builtin
def store_shared(addresses: Any, start: Any, size: Any, values: Any, _semantic: Any = None) -> None:
    """The counterpart of `load_shared`. It writes only within `size` bytes from the address `start`."""
    vector = addresses.type.layout.size_per_thread[1]
    words = vector // 2
    text = (
        f"{{ .reg .b32 offset; .reg .pred live; sub.u32 offset, ${words}, ${words + vector};\n"
        f"setp.lt.u32 live, offset, ${words + 2 * vector};\n"
        f"@live st.shared.v{words}.b32 [${words}], {{{numbered(words + 3 * vector, words)}}}; }}"
    )
    constraints, arguments = ",".join(["=r"] * words + ["r"] * (3 * vector + words)), [addresses, start, size, values]
    gl.inline_asm_elementwise(text, constraints, arguments, values.dtype, False, vector, _semantic=_semantic)


@builtin
def store_vectors(addresses: Any, values: Any, vector: int, _semantic: Any = None) -> None:
    """The counterpart of `load_shared` for at least 32 bits, in any layout."""
    kind, words, _ = _words(values.dtype, vector)
    text = f"st.shared.{kind} [${words}], {{{numbered(words + vector, words)}}};"
    constraints = ",".join(["=r"] * words + ["r"] * (vector + words))
    gl.inline_asm_elementwise(text, constraints, [addresses, values], values.dtype, False, vector, _semantic=_semantic)


@builtin
def send_vectors(addresses: Any, values: Any, barrier: Any, rank: Any, _semantic: Any = None) -> None:
    """`store_vectors` for four fp32 values, to a program of the cluster. Its barrier counts the bytes, as from TMA."""
    text = (
        "{ .reg .b32 at, barrier; mapa.shared::cluster.u32 at, $4, $16; mapa.shared::cluster.u32 barrier, $12, $16;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {$8, $9, $10, $11}, [barrier]; }"
    )
    constraints, arguments = ",".join(["=r"] * 4 + ["r"] * 16), [addresses, values, barrier, rank]
    gl.inline_asm_elementwise(text, constraints, arguments, tl.int32, False, 4, _semantic=_semantic)


@builtin
def store_transposed(address: Any, piece: Any, _semantic: Any = None) -> None:
    """Stores a 16-bit piece of 32 columns from the accumulator layout, each column as a swizzled row of 128 bytes."""
    text = (
        "{ .reg .b32 thread, column, vector, bits, at; mov.u32 thread, %tid.x; and.b32 column, thread, 7;\n"
        "bfe.u32 vector, thread, 3, 1; bfe.u32 bits, thread, 5, 2; mad.lo.u32 vector, bits, 2, vector;\n"
        "xor.b32 vector, vector, column; bfe.u32 bits, thread, 4, 1; mad.lo.u32 column, bits, 8, column;\n"
        "mad.lo.u32 at, column, 8, vector; mad.lo.u32 at, at, 16, $16;\n"
    )
    for half in range(2):
        text += (
            f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [at + {2048 * half}], {{{numbered(8 + 4 * half, 4)}}};\n"
        )
    constraints = ",".join(["=r"] * 8 + ["r"] * 24)
    gl.inline_asm_elementwise(text + "}", constraints, [piece, address], piece.dtype, False, 16, _semantic=_semantic)


@builtin
def store_pairs(addresses: Any, piece: Any, mask: Any, are_neighbours: bool, _semantic: Any = None) -> None:
    """Stores a piece from the accumulator layout. If columns 2i and 2i + 1 `are_neighbours`, they take one access."""
    is_short = piece.dtype.primitive_bitwidth == 16
    words = 1 if is_short else 2
    first, second, value, live = f"${words}", f"${words + 1}", words + 2, 2 * words + 2
    text = f".reg .pred one, two; setp.ne.u32 one, ${live}, 0; setp.ne.u32 two, ${live + 1}, 0;\n"
    if are_neighbours:
        text += f"@one st.shared{'' if is_short else '.v2'}.b32 [{first}], {{{numbered(value, words)}}};"
    elif is_short:
        text += f".reg .b16 low, high; mov.b32 {{low, high}}, ${value};\n"
        text += f"@one st.shared.b16 [{first}], low; @two st.shared.b16 [{second}], high;"
    else:
        text += f"@one st.shared.b32 [{first}], ${value}; @two st.shared.b32 [{second}], ${value + 1};"
    constraints = ",".join(["=r"] * words + ["r"] * (words + 4))
    arguments = [addresses, piece, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(f"{{ {text} }}", constraints, arguments, piece.dtype, False, 2, _semantic=_semantic)
