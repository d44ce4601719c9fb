"""Hopper's asynchronous instructions (TMA, WGMMA and mbarriers), for warp-specialized Gluon kernels.

Gluon's own TMA loads and MMAs take only tiles that are powers of two, whole and aligned, and in Triton 3.6 it has no
im2col. Convolution needs tiles of 192 pixels, and MMAs that start at any pixel of a loaded patch. So these functions
give the PTX themselves, and shared memory is addressed by plain integers.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from solvent.runtime import language
from solvent.runtime.device import Device
from solvent.runtime.dtypes import DATA_TYPES
from solvent.runtime.language import gl, tl
from solvent.runtime.launch import Integer

ROWS = 64
"""The M of one WGMMA, and the rows of each piece of its accumulator."""
SWIZZLE_SPAN = 1024
"""The swizzle repeats after this many bytes, so TMA boxes start at multiples of it."""
_DEPTH_BYTES = 32
_WARPGROUP_PRODUCER_REGISTERS = 88
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_OPERAND_TYPES = {row.pointer: row.mma for row in DATA_TYPES.values()}


def why_unavailable(device: Device) -> str | None:
    if reason := device.why_no_kernels():
        return reason
    if device.arch != "sm_90":
        return f"needs a Hopper GPU (sm_90), not {device.arch}"
    return language.NO_GLUON


class Matrix(NamedTuple):
    """How an operand of `wgmma` lies in shared memory: in swizzled rows, as TMA leaves them."""

    row_bytes: Integer
    transposed: Integer
    """Whether K runs across rows instead of along them."""
    group_stride: Integer
    """Bytes from one group of eight rows to the next."""
    block_stride: Integer
    """If transposed, the bytes from a row to its continuation."""


def _builtin(function: Callable[..., Any]) -> Any:
    """A builtin that gets constants and tuples as Python values."""

    @functools.wraps(function)
    def unwrapping(*arguments: Any, **keywords: Any) -> Any:
        return function(*map(_python, arguments), **keywords)

    return language.builtin(unwrapping)


def _python(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        return [_python(item) for item in value.values]
    return value.value if isinstance(value, tl.constexpr) else value


def _ptx(text: str, arguments: Sequence[Any], semantic: Any) -> Any:
    """Runs `text` in every thread. In it, $0 is an integer result and the arguments count from $1."""
    tensors = [semantic.to_tensor(argument) for argument in arguments]
    constraints = ",".join(["=r", *("l" if tensor.dtype.is_ptr() else "r" for tensor in tensors)])
    handles, types = [tensor.handle for tensor in tensors], [tl.int32.to_ir(semantic.builder)]
    call = semantic.builder.create_inline_asm("{\n" + text + "\n}", constraints, handles, types, False, 1)
    return tl.tensor(call.get_result(0), tl.int32)


def _operands(first: int, count: int) -> str:
    return ", ".join(f"${first + i}" for i in range(count))


_ONE_LANE = ".reg .pred one; elect.sync _|one, 0xffffffff;\n"


@language.builtin
def specialize(
    consumer: Any,
    count: Any,
    producers: Any,
    warps: Any,
    arguments: Any,
    cluster: Any = 1,
    producer_registers: Any = 0,
    _semantic: Any = None,
    _generator: Any = None,
) -> None:
    """Runs `count` warpgroups in `consumer`, each given its number first, and the first `producers` on `warps` each.

    If `producers` is one function, it is given its number too. In a `cluster` of several programs, or of a run-time
    number, each function calls `cluster_sync` once.
    """
    groups, sizes = _python(count), _python(warps)
    partitions = [(_python(consumer), (tl.constexpr(i), *arguments)) for i in range(groups)]
    if isinstance(_python(producers), list):
        partitions += [(producer, tuple(arguments)) for producer in _python(producers)[: len(sizes)]]
    else:
        partitions += [(_python(producers), (tl.constexpr(i), *arguments)) for i in range(len(sizes))]
    # Registers go to whole warpgroups, and a thread of each together have 512. Producers under four warps share one.
    few = _python(producer_registers) or (40 if groups < 3 and sum(size % 4 for size in sizes) <= 2 else 56)
    many = (512 - few * bool(sizes) - _WARPGROUP_PRODUCER_REGISTERS * sizes.count(4)) // max(2, groups) // 8 * 8
    is_cluster = isinstance(cluster, tl.tensor) or _python(cluster) > 1
    while is_cluster and sum(sizes) % 4:  # the barrier also counts the warps that fill up a warpgroup
        partitions, sizes = [*partitions, (_idle, ())], [*sizes, 2 - sum(sizes) % 2]
    registers = [many] * (groups - 1) + [_WARPGROUP_PRODUCER_REGISTERS if size == 4 else few for size in sizes]
    gl.warp_specialize(partitions, [4] * (groups - 1) + sizes, registers, _semantic=_semantic, _generator=_generator)


@_builtin
def cluster_sync(_semantic: Any = None) -> None:
    """Waits for all warps of the cluster, after which every program's mbarriers are initialized."""
    text = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
    _ptx(text, [], _semantic)


@language.jit
def _idle() -> None:
    cluster_sync()


@_builtin
def shared_memory(size: Any, _semantic: Any = None) -> Any:
    """The address of the `size` bytes that the launch reserves. They lie above Triton's own."""
    text = (
        ".reg .b32 start, total; mov.u32 start, global_smem; mov.u32 total, %dynamic_smem_size;\n"
        f"add.s32 start, start, total; sub.s32 start, start, $1; and.b32 $0, start, {-SWIZZLE_SPAN};"
    )
    return _ptx(text, [size], _semantic)


@_builtin
def mbarrier_init(address: Any, count: Any, arrivals: int, _semantic: Any = None) -> None:
    """Initializes up to 128 mbarriers of 8 bytes each. A phase of each completes after this many `arrivals`."""
    text = (
        ".reg .b32 thread, at; .reg .pred mine; mov.u32 thread, %tid.x;\n"
        "mad.lo.u32 at, thread, 8, $1; setp.lt.u32 mine, thread, $2;\n"
        f"@mine mbarrier.init.shared::cta.b64 [at], {arrivals};"
    )
    _ptx(text, [address, count], _semantic)


@_builtin
def fill_ones(address: Any, size: int, dtype: Any, _semantic: Any = None) -> None:
    """Fills up to 512 bytes of shared memory with 16-bit ones."""
    text = (
        ".reg .b32 thread, at; .reg .pred mine; mov.u32 thread, %tid.x;\n"
        f"mad.lo.u32 at, thread, 4, $1; setp.lt.u32 mine, thread, {size // 4};\n"
        f"@mine st.shared.b32 [at], {0x10001 * (0x3C00 if dtype == tl.float16 else 0x3F80)};"
    )
    _ptx(text, [address], _semantic)


@_builtin
def fence_proxy_async(_semantic: Any = None) -> None:
    """Makes what this warp has written to shared memory visible to TMA and WGMMA."""
    _ptx("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;", [], _semantic)


@_builtin
def mbarrier_wait(barrier: Any, phase: Any, _semantic: Any = None) -> None:
    """Waits until the barrier's phase with this phase bit is complete. On a new barrier, 1 passes."""
    text = ".reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;\n@!done bra.uni again;"
    _ptx(text, [barrier, phase], _semantic)


@_builtin
def mbarrier_arrive(barrier: Any, programs: int = 1, _semantic: Any = None) -> None:
    """Arrives once for each warp; with several `programs`, in each of the cluster. A barrier of 0 stands for none."""
    text = _ONE_LANE + "setp.ne.and.u32 one, $1, 0, one; @one mbarrier.arrive.shared::cta.b64 _, [$1];"
    if programs > 1:
        text = (
            f".reg .b32 lane, at; .reg .pred mine; mov.u32 lane, %laneid; setp.lt.u32 mine, lane, {programs};\n"
            f"setp.ne.and.u32 mine, $1, 0, mine; and.b32 lane, lane, {programs - 1};\n"
            "mapa.shared::cluster.u32 at, $1, lane; @mine mbarrier.arrive.shared::cluster.b64 _, [at];"
        )
    _ptx(text, [barrier], _semantic)


@_builtin
def mbarrier_expect_tx(barrier: Any, size: Any, _semantic: Any = None) -> None:
    """Each warp arrives, and makes the phase also wait for TMA loads of `size` bytes."""
    _ptx(_ONE_LANE + "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", [barrier, size], _semantic)


@_builtin
def prefetch(tensor_map: Any, _semantic: Any = None) -> None:
    """Fetches a TMA descriptor, which the first load would wait for."""
    _ptx("prefetch.tensormap [$1];", [tensor_map], _semantic)


def _im2col(shifts: Sequence[Any], first: int) -> tuple[str, str, str]:
    """The code, the mode and the operand for a TMA instruction whose `shifts` are the arguments from `first` on."""
    names = [f"shift{axis}" for axis in range(len(shifts))]
    text = "".join(f".reg .b16 {name}; cvt.u16.u32 {name}, ${first + i};\n" for i, name in enumerate(names))
    return (text, ".im2col", f", {{{', '.join(names)}}}") if shifts else ("", "", "")


@_builtin
def tma_load(
    tensor_map: Any,
    corner: Sequence[Any],
    shifts: Sequence[Any],
    target: Any,
    barrier: Any,
    programs: int = 1,
    _semantic: Any = None,
) -> None:
    """Starts to load a box. Only a descriptor in im2col mode takes `shifts`, the filter offsets of every pixel.

    With several `programs`, it is a multicast to the same addresses in each of the cluster.
    """
    text, mode, extra = _im2col(shifts, 4 + len(corner))
    multicast = ""
    if programs > 1:
        text += f".reg .b16 all; mov.b16 all, {2**programs - 1};\n"
        multicast, extra = ".multicast::cluster", extra + ", all"
    text += (
        f"@one cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes"
        f"{multicast} [$2], [$1, {{{_operands(4, len(corner))}}}], [$3]{extra};"
    )
    _ptx(_ONE_LANE + text, [tensor_map, target, barrier, *corner, *shifts], _semantic)


@_builtin
def tma_prefetch(tensor_map: Any, corner: Sequence[Any], shifts: Sequence[Any], _semantic: Any = None) -> None:
    """Brings a box into L2. That cache is coherent, so an earlier kernel may still be writing the tensor."""
    text, mode, extra = _im2col(shifts, 2 + len(corner))
    text += f"@one cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global{mode} [$1, {{{_operands(2, len(corner))}}}]"
    _ptx(f"{_ONE_LANE}{text}{extra};", [tensor_map, *corner, *shifts], _semantic)


@_builtin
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
    _ptx(text + "bra.uni next;\nend:", [address, squares], _semantic)


@_builtin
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
    _ptx(text + "bra.uni next;\nend:", [address], _semantic)


@_builtin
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


@_builtin
def stage_indices(
    rows: int, columns: int, vector: int, lanes: int, warps: int, _semantic: Any = None
) -> tuple[Any, ...]:
    """The rows and columns of a tile in shared memory that `warps` access: `lanes` to a row, a `vector` at a time."""
    across = max(1, lanes // 32)
    layout = gl.BlockedLayout([1, vector], [32 * across // lanes, lanes // across], [warps // across, across], [1, 0])
    sizes = enumerate((rows, columns))
    return tuple(gl.arange(0, size, gl.SliceLayout(1 - dim, layout), _semantic=_semantic) for dim, size in sizes)


@_builtin
def swizzled(offsets: Any, row_bytes: int, _semantic: Any = None) -> Any:
    """Where TMA puts the bytes at these offsets of a box."""
    text = f"{{ .reg .b32 mix; shr.u32 mix, $1, 3; and.b32 mix, mix, {row_bytes - 16}; xor.b32 $0, $1, mix; }}"
    return gl.inline_asm_elementwise(text, "=r,r", [offsets], tl.int32, True, 1, _semantic=_semantic)


def _words(dtype: Any, vector: int) -> tuple[str, int, str]:
    """The type of one access to `vector` elements, the number of its registers, and their constraint."""
    bits = vector * dtype.primitive_bitwidth
    return (f"v{bits // 32}.b32", bits // 32, "r") if bits > 32 else (f"b{bits}", 1, "r" if bits == 32 else "h")


@_builtin
def load_shared(addresses: Any, dtype: Any, vector: int = 0, _semantic: Any = None) -> Any:
    """Loads from shared memory, `vector` of a thread's elements at a time, from the address of the first of them.

    By default that is the vector of `stage_indices`.
    """
    vector = vector or addresses.type.layout.size_per_thread[1]
    kind, words, register = _words(dtype, vector)
    text = f"ld.shared.{kind} {{{_operands(0, words)}}}, [${words}];"
    constraints = ",".join([f"={register}"] * words + ["r"] * vector)
    return gl.inline_asm_elementwise(text, constraints, [addresses], dtype, False, vector, _semantic=_semantic)


@_builtin
def store_shared(addresses: Any, start: Any, size: Any, values: Any, _semantic: Any = None) -> None:
    """The counterpart of `load_shared`. It writes only within `size` bytes from the address `start`."""
    vector = addresses.type.layout.size_per_thread[1]
    words = vector // 2
    text = (
        f"{{ .reg .b32 offset; .reg .pred live; sub.u32 offset, ${words}, ${words + vector};\n"
        f"setp.lt.u32 live, offset, ${words + 2 * vector};\n"
        f"@live st.shared.v{words}.b32 [${words}], {{{_operands(words + 3 * vector, words)}}}; }}"
    )
    constraints, arguments = ",".join(["=r"] * words + ["r"] * (3 * vector + words)), [addresses, start, size, values]
    gl.inline_asm_elementwise(text, constraints, arguments, values.dtype, False, vector, _semantic=_semantic)


@_builtin
def store_vectors(addresses: Any, values: Any, vector: int, _semantic: Any = None) -> None:
    """The counterpart of `load_shared` for at least 32 bits, in any layout."""
    kind, words, _ = _words(values.dtype, vector)
    text = f"st.shared.{kind} [${words}], {{{_operands(words + vector, words)}}};"
    constraints = ",".join(["=r"] * words + ["r"] * (vector + words))
    gl.inline_asm_elementwise(text, constraints, [addresses, values], values.dtype, False, vector, _semantic=_semantic)


@_builtin
def send_vectors(addresses: Any, values: Any, barrier: Any, rank: Any, _semantic: Any = None) -> None:
    """`store_vectors` for four fp32 values, to a program of the cluster. Its barrier counts the bytes, as from TMA."""
    text = (
        "{ .reg .b32 at, barrier; mapa.shared::cluster.u32 at, $4, $16; mapa.shared::cluster.u32 barrier, $12, $16;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {$8, $9, $10, $11}, [barrier]; }"
    )
    constraints, arguments = ",".join(["=r"] * 4 + ["r"] * 16), [addresses, values, barrier, rank]
    gl.inline_asm_elementwise(text, constraints, arguments, tl.int32, False, 4, _semantic=_semantic)


@_builtin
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
            f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [at + {2048 * half}], {{{_operands(8 + 4 * half, 4)}}};\n"
        )
    constraints = ",".join(["=r"] * 8 + ["r"] * 24)
    gl.inline_asm_elementwise(text + "}", constraints, [piece, address], piece.dtype, False, 16, _semantic=_semantic)


@_builtin
def store_pairs(addresses: Any, piece: Any, mask: Any, are_neighbours: bool, _semantic: Any = None) -> None:
    """Stores a piece from the accumulator layout. If columns 2i and 2i + 1 `are_neighbours`, they take one access."""
    is_short = piece.dtype.primitive_bitwidth == 16
    words = 1 if is_short else 2
    first, second, value, live = f"${words}", f"${words + 1}", words + 2, 2 * words + 2
    text = f".reg .pred one, two; setp.ne.u32 one, ${live}, 0; setp.ne.u32 two, ${live + 1}, 0;\n"
    if are_neighbours:
        text += f"@one st.shared{'' if is_short else '.v2'}.b32 [{first}], {{{_operands(value, words)}}};"
    elif is_short:
        text += f".reg .b16 low, high; mov.b32 {{low, high}}, ${value};\n"
        text += f"@one st.shared.b16 [{first}], low; @two st.shared.b16 [{second}], high;"
    else:
        text += f"@one st.shared.b32 [{first}], ${value}; @two st.shared.b32 [{second}], ${value + 1};"
    constraints = ",".join(["=r"] * words + ["r"] * (words + 4))
    arguments = [addresses, piece, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(f"{{ {text} }}", constraints, arguments, piece.dtype, False, 2, _semantic=_semantic)


@_builtin
def load_run(pointer: Any, size: Any, target: Any, barrier: Any, _semantic: Any = None) -> None:
    """Starts to load `size` contiguous bytes by TMA. The size and both addresses are multiples of 16."""
    text = "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$3], [$1], $2, [$4];"
    _ptx(_ONE_LANE + text, [pointer, size, target, barrier], _semantic)


@_builtin
def store_run(pointer: Any, size: Any, source: Any, _semantic: Any = None) -> None:
    """The counterpart of `load_run`, which the first thread of a warpgroup starts."""
    text = (
        ".reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; and.b32 thread, thread, 127;\n"
        "setp.eq.u32 first, thread, 0; @first cp.async.bulk.global.shared::cta.bulk_group [$1], [$3], $2;"
    )
    _ptx(text, [pointer, size, source], _semantic)


@_builtin
def wait_for_stored_runs(_semantic: Any = None) -> None:
    """Waits until the stores that this thread has started have read their shared memory."""
    _ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;", [], _semantic)


@_builtin
def copy_async(addresses: Any, pointers: Any, mask: Any, size: int, _semantic: Any = None) -> None:
    """Starts to copy `size` bytes from each pointer to shared memory, or zeros where the mask is false."""
    text = (
        f"{{ .reg .pred wanted; .reg .b32 size; setp.ne.u32 wanted, $3, 0; selp.b32 size, {size}, 0, wanted;\n"
        f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, size; }}"
    )
    arguments = [addresses, pointers, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(text, "=r,r,l,r", arguments, tl.int32, False, 1, _semantic=_semantic)


@_builtin
def commit_copies(_semantic: Any = None) -> None:
    """Makes a group of the thread's latest `copy_async` calls. It may be empty."""
    _ptx("cp.async.commit_group;", [], _semantic)


@_builtin
def wait_for_copies(pending: int, _semantic: Any = None) -> None:
    """Waits for all the thread's groups of copies but the `pending` latest."""
    _ptx(f"cp.async.wait_group {pending};", [], _semantic)


@_builtin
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


@_builtin
def zeros(pieces: int, columns: int, _semantic: Any = None) -> tuple[Any, ...]:
    """A warpgroup's fp32 accumulators, in pieces because a tensor's sizes must be powers of two."""
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])
    return tuple(gl.full([ROWS, columns], 0.0, tl.float32, layout, _semantic=_semantic) for _ in range(pieces))


def _on_acc(text: Callable[[list[str]], str], acc: Sequence[Any], scalars: Sequence[Any], semantic: Any) -> Any:
    """Runs PTX that changes `acc` in place. They are its first operands, and `text` is given the scalars' names."""
    each = acc[0].type.numel // 128
    count = each * len(acc)
    names = [f"${2 * count + each * i}" for i in range(len(scalars))]  # each is repeated for every element
    constraints = ",".join(["=f"] * count + [str(i) for i in range(count)] + ["r"] * each * len(scalars))
    code, types = "{\n" + text(names) + "\n}", [tl.float32] * len(acc)
    arguments = [*acc, *scalars]
    return tuple(gl.inline_asm_elementwise(code, constraints, arguments, types, False, each, _semantic=semantic))


def _descriptor(name: str, row_bytes: int, transposed: bool, address: str, group: str, block: str) -> str:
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


def _wgmma_instruction(columns: int, dtype: Any) -> str:
    kind, depth = _OPERAND_TYPES[dtype.name], 8 * _DEPTH_BYTES // dtype.primitive_bitwidth
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.f32.{kind}.{kind}"


@_builtin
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
    instruction = _wgmma_instruction(columns, dtype)
    flags = "1, 1, 1" + f", {int(left.transposed)}, {int(right.transposed)}" * (size == 2)

    def text(names: list[str]) -> str:
        code = _descriptor("a", left.row_bytes, left.transposed, *names[:3])
        code += _descriptor("b", right.row_bytes, right.transposed, *names[3:])
        code += ".reg .b32 low; wgmma.fence.sync.aligned;\n"
        for step, block in itertools.product(
            range(skipped * size // _DEPTH_BYTES, depth * size // _DEPTH_BYTES), range(blocks)
        ):
            tile, along = (0, step) if left.transposed else divmod(step, left.row_bytes // _DEPTH_BYTES)
            start = ROWS * (block * depth * size + tile * left.row_bytes)
            code += (
                f"mad.lo.u32 low, a_step, {along}, a_low; add.u32 low, low, {start // 16}; "
                f"mov.b64 a, {{low, a_high}}; mad.lo.u32 low, b_step, {step}, b_low; mov.b64 b, {{low, b_high}};\n"
                f"{instruction} {{{_operands(block * columns // 2, columns // 2)}}}, a, b, {flags};\n"
            )
        return code + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"

    scalars = [a_address, left.group_stride, left.block_stride, b_address, right.group_stride, right.block_stride]
    return _on_acc(text, acc, scalars, _semantic)  # type: ignore[no-any-return]


@_builtin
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
        starts = _descriptor("b", 128, False, names[-1], "1024", "0") + "wgmma.fence.sync.aligned;\n"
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
                f"{{{_operands(block * columns // 2, columns // 2)}}}, {{{', '.join(a)}}}, b, 1, 1, 1;\n"
            )
        return loads + starts + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return _on_acc(text, acc, [*a_addresses, b_address], _semantic)


@_builtin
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
    right, size, kind = Matrix(*b), dtype.primitive_bitwidth // 8, _OPERAND_TYPES[dtype.name]
    columns = acc[0].type.shape[1] * len(acc) // blocks
    instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}k{_DEPTH_BYTES // size}.f32.{kind}.{kind}"
    flags = "1, 1, 1" + f", {int(right.transposed)}" * (size == 2)

    def text(names: list[str]) -> str:
        loads = f".reg .b32 low, word<{4 * len(masks)}>, a<{4 * len(masks)}>;\n"
        starts = _descriptor("b", right.row_bytes, right.transposed, *names[:3]) + "wgmma.fence.sync.aligned;\n"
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
                f"{instruction} {{{_operands(block * columns // 2, columns // 2)}}}, {{{', '.join(a)}}}, b, {flags};\n"
            )
        return loads + starts + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return _on_acc(text, acc, [b_address, right.group_stride, right.block_stride, *addresses, *masks], _semantic)


@_builtin
def store_row_pairs(pointers: Any, piece: Any, mask: Any, _semantic: Any = None) -> None:
    """Stores an fp32 piece whose rows that are 8 apart are neighbours in memory, and are masked alike."""
    text = "{ .reg .pred live;\n"
    for i in range(2):
        text += f"setp.ne.u32 live, ${12 + i}, 0; @live st.global.v2.b32 [${4 + i}], {{${8 + i}, ${10 + i}}};\n"
    constraints = ",".join(["=r"] * 4 + ["l"] * 4 + ["r"] * 8)
    words = piece.to(tl.int32, bitcast=True, _semantic=_semantic)
    arguments = [pointers, words, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(text + "}", constraints, arguments, tl.int32, False, 4, _semantic=_semantic)


@_builtin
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
    blocks, kind = len(a_offsets), _OPERAND_TYPES[dtype.name]
    columns = acc[0].type.shape[1] * len(acc) // blocks

    def text(names: list[str]) -> str:
        code = _descriptor("b", 128, False, names[3], "1024", "0")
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
                    f"{{{_operands(block * columns // 2, columns // 2)}}}, {{{a}}}, b, 1, 1, 1, 0;\n"
                )
        return code + "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"

    return _on_acc(text, acc, [a_address, first, end, b_address, *a_offsets], _semantic)


@_builtin
def wgmma_wait(acc: Sequence[Any], _semantic: Any = None) -> Any:
    """Waits for the last WGMMA."""
    return _on_acc(lambda _: "wgmma.wait_group.sync.aligned 0;", acc, [], _semantic)


@_builtin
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


@_builtin
def for_memory(piece: Any, rows_fastest: bool, vector: int, _semantic: Any = None) -> Any:
    """Changes a piece's layout so that a warp's accesses of `vector` elements are neighbours."""
    along = min(32, piece.type.shape[0 if rows_fastest else 1] // vector)
    sizes, lanes, warps, order = [1, vector], [32 // along, along], [4, 1], [1, 0]
    if rows_fastest:
        sizes, lanes, warps, order = sizes[::-1], lanes[::-1], warps[::-1], order[::-1]
    return gl.convert_layout(piece, gl.BlockedLayout(sizes, lanes, warps, order), _semantic=_semantic)


@_builtin
def interleaved(even: Any, odd: Any, _semantic: Any = None) -> Any:
    """A piece that takes its columns from these two in turn."""
    rows, columns = even.type.shape
    return gl.reshape(gl.join(even, odd, _semantic=_semantic), [rows, 2 * columns], _semantic=_semantic)


@_builtin
def widened(piece: Any, _semantic: Any = None) -> Any:
    """Converts 16-bit values to fp32 from their pairs. Otherwise the compiler rounds them singly, which is slow."""
    if piece.dtype == tl.float32:
        return piece
    text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    if piece.dtype == tl.float16:
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return gl.inline_asm_elementwise(text, "=r,=r,r", [piece], tl.float32, True, 2, _semantic=_semantic)


@_builtin
def converted(values: Any, other: Any, _semantic: Any = None) -> Any:
    """Moves `values` between threads, to give them the layout of `other`."""
    return gl.convert_layout(values, other.type.layout, _semantic=_semantic)


@_builtin
def like(values: Any, other: Any, _semantic: Any = None) -> Any:
    """Gives `values` the layout of `other`. The threads must hold them so already."""
    return gl.convert_layout(values, other.type.layout, assert_trivial=True, _semantic=_semantic)


@_builtin
def thread_numbers(_semantic: Any = None) -> Any:
    """Each thread's number in its warpgroup."""
    return gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]), _semantic=_semantic)


@_builtin
def indices(piece: Any, _semantic: Any = None) -> tuple[Any, ...]:
    """The numbers of a piece's rows, and of its columns."""
    kind = piece.type
    return tuple(
        gl.arange(0, kind.shape[dim], gl.SliceLayout(1 - dim, kind.layout), _semantic=_semantic) for dim in (0, 1)
    )
