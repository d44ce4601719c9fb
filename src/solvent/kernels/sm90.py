"""Hopper's warp specialization, mbarriers and asynchronous copies (TMA and `cp.async`), for Gluon kernels.

Gluon's own TMA loads take only tiles that are powers of two, and in Triton 3.6 it has no im2col. So these functions
give the PTX themselves, and shared memory is addressed by plain integers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from solvent.kernels.ptx import builtin, numbered, run_ptx, unwrapped
from solvent.runtime import language
from solvent.runtime.device import Device
from solvent.runtime.language import gl, tl

SWIZZLE_SPAN = 1024
"""The swizzle repeats after this many bytes, so TMA boxes start at multiples of it."""
_WARPGROUP_PRODUCER_REGISTERS = 88


def why_unavailable(device: Device) -> str | None:
    if reason := device.why_no_kernels():
        return reason
    if device.arch != "sm_90":
        return f"needs a Hopper GPU (sm_90), not {device.arch}"
    return language.NO_GLUON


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
    groups, sizes = unwrapped(count), unwrapped(warps)
    partitions = [(unwrapped(consumer), (tl.constexpr(i), *arguments)) for i in range(groups)]
    if isinstance(unwrapped(producers), list):
        partitions += [(producer, tuple(arguments)) for producer in unwrapped(producers)[: len(sizes)]]
    else:
        partitions += [(unwrapped(producers), (tl.constexpr(i), *arguments)) for i in range(len(sizes))]
    # Registers go to whole warpgroups, and a thread of each together have 512. Producers under four warps share one.
    few = unwrapped(producer_registers) or (40 if groups < 3 and sum(size % 4 for size in sizes) <= 2 else 56)
    many = (512 - few * bool(sizes) - _WARPGROUP_PRODUCER_REGISTERS * sizes.count(4)) // max(2, groups) // 8 * 8
    is_cluster = isinstance(cluster, tl.tensor) or unwrapped(cluster) > 1
    while is_cluster and sum(sizes) % 4:  # the barrier also counts the warps that fill up a warpgroup
        partitions, sizes = [*partitions, (_idle, ())], [*sizes, 2 - sum(sizes) % 2]
    registers = [many] * (groups - 1) + [_WARPGROUP_PRODUCER_REGISTERS if size == 4 else few for size in sizes]
    gl.warp_specialize(partitions, [4] * (groups - 1) + sizes, registers, _semantic=_semantic, _generator=_generator)


@builtin
def cluster_sync(_semantic: Any = None) -> None:
    """Waits for all warps of the cluster, after which every program's mbarriers are initialized."""
    text = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
    run_ptx(text, [], _semantic)


@language.jit
def _idle() -> None:
    cluster_sync()


@builtin
def shared_memory(size: Any, _semantic: Any = None) -> Any:
    """The address of the `size` bytes that the launch reserves. They lie above Triton's own."""
    text = (
        ".reg .b32 start, total; mov.u32 start, global_smem; mov.u32 total, %dynamic_smem_size;\n"
        f"add.s32 start, start, total; sub.s32 start, start, $1; and.b32 $0, start, {-SWIZZLE_SPAN};"
    )
    return run_ptx(text, [size], _semantic)


@builtin
def mbarrier_init(address: Any, count: Any, arrivals: int, _semantic: Any = None) -> None:
    """Initializes up to 128 mbarriers of 8 bytes each. A phase of each completes after this many `arrivals`."""
    text = (
        ".reg .b32 thread, at; .reg .pred mine; mov.u32 thread, %tid.x;\n"
        "mad.lo.u32 at, thread, 8, $1; setp.lt.u32 mine, thread, $2;\n"
        f"@mine mbarrier.init.shared::cta.b64 [at], {arrivals};"
    )
    run_ptx(text, [address, count], _semantic)


@builtin
def fence_proxy_async(_semantic: Any = None) -> None:
    """Makes what this warp has written to shared memory visible to TMA and WGMMA."""
    run_ptx("fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;", [], _semantic)


@builtin
def mbarrier_wait(barrier: Any, phase: Any, _semantic: Any = None) -> None:
    """Waits until the barrier's phase with this phase bit is complete. On a new barrier, 1 passes."""
    text = ".reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;\n@!done bra.uni again;"
    run_ptx(text, [barrier, phase], _semantic)


@builtin
def mbarrier_arrive(barrier: Any, programs: int = 1, _semantic: Any = None) -> None:
    """Arrives once for each warp; with several `programs`, in each of the cluster. A barrier of 0 stands for none."""
    text = _ONE_LANE + "setp.ne.and.u32 one, $1, 0, one; @one mbarrier.arrive.shared::cta.b64 _, [$1];"
    if programs > 1:
        text = (
            f".reg .b32 lane, at; .reg .pred mine; mov.u32 lane, %laneid; setp.lt.u32 mine, lane, {programs};\n"
            f"setp.ne.and.u32 mine, $1, 0, mine; and.b32 lane, lane, {programs - 1};\n"
            "mapa.shared::cluster.u32 at, $1, lane; @mine mbarrier.arrive.shared::cluster.b64 _, [at];"
        )
    run_ptx(text, [barrier], _semantic)


@builtin
def mbarrier_expect_tx(barrier: Any, size: Any, _semantic: Any = None) -> None:
    """Each warp arrives, and makes the phase also wait for TMA loads of `size` bytes."""
    run_ptx(_ONE_LANE + "@one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", [barrier, size], _semantic)


@builtin
def prefetch(tensor_map: Any, _semantic: Any = None) -> None:
    """Fetches a TMA descriptor, which the first load would wait for."""
    run_ptx("prefetch.tensormap [$1];", [tensor_map], _semantic)


def _im2col(shifts: Sequence[Any], first: int) -> tuple[str, str, str]:
    """The code, the mode and the operand for a TMA instruction whose `shifts` are the arguments from `first` on."""
    names = [f"shift{axis}" for axis in range(len(shifts))]
    text = "".join(f".reg .b16 {name}; cvt.u16.u32 {name}, ${first + i};\n" for i, name in enumerate(names))
    return (text, ".im2col", f", {{{', '.join(names)}}}") if shifts else ("", "", "")


@builtin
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
        f"{multicast} [$2], [$1, {{{numbered(4, len(corner))}}}], [$3]{extra};"
    )
    run_ptx(_ONE_LANE + text, [tensor_map, target, barrier, *corner, *shifts], _semantic)


@builtin
def tma_prefetch(tensor_map: Any, corner: Sequence[Any], shifts: Sequence[Any], _semantic: Any = None) -> None:
    """Brings a box into L2. That cache is coherent, so an earlier kernel may still be writing the tensor."""
    text, mode, extra = _im2col(shifts, 2 + len(corner))
    text += f"@one cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global{mode} [$1, {{{numbered(2, len(corner))}}}]"
    run_ptx(f"{_ONE_LANE}{text}{extra};", [tensor_map, *corner, *shifts], _semantic)


@builtin
def load_run(pointer: Any, size: Any, target: Any, barrier: Any, _semantic: Any = None) -> None:
    """Starts to load `size` contiguous bytes by TMA. The size and both addresses are multiples of 16."""
    text = "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$3], [$1], $2, [$4];"
    run_ptx(_ONE_LANE + text, [pointer, size, target, barrier], _semantic)


@builtin
def store_run(pointer: Any, size: Any, source: Any, _semantic: Any = None) -> None:
    """The counterpart of `load_run`, which the first thread of a warpgroup starts."""
    text = (
        ".reg .b32 thread; .reg .pred first; mov.u32 thread, %tid.x; and.b32 thread, thread, 127;\n"
        "setp.eq.u32 first, thread, 0; @first cp.async.bulk.global.shared::cta.bulk_group [$1], [$3], $2;"
    )
    run_ptx(text, [pointer, size, source], _semantic)


@builtin
def wait_for_stored_runs(_semantic: Any = None) -> None:
    """Waits until the stores that this thread has started have read their shared memory."""
    run_ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;", [], _semantic)


@builtin
def copy_async(addresses: Any, pointers: Any, mask: Any, size: int, _semantic: Any = None) -> None:
    """Starts to copy `size` bytes from each pointer to shared memory, or zeros where the mask is false."""
    text = (
        f"{{ .reg .pred wanted; .reg .b32 size; setp.ne.u32 wanted, $3, 0; selp.b32 size, {size}, 0, wanted;\n"
        f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, size; }}"
    )
    arguments = [addresses, pointers, mask.to(tl.int32, _semantic=_semantic)]
    gl.inline_asm_elementwise(text, "=r,r,l,r", arguments, tl.int32, False, 1, _semantic=_semantic)


@builtin
def commit_copies(_semantic: Any = None) -> None:
    """Makes a group of the thread's latest `copy_async` calls. It may be empty."""
    run_ptx("cp.async.commit_group;", [], _semantic)


@builtin
def wait_for_copies(pending: int, _semantic: Any = None) -> None:
    """Waits for all the thread's groups of copies but the `pending` latest."""
    run_ptx(f"cp.async.wait_group {pending};", [], _semantic)
