"""The cluster kernel's instructions for distributed shared memory. The terms are those of `instructions`."""

from __future__ import annotations

from typing import Any

from solvent.kernels.ptx import builtin
from solvent.ops.rnn.solvers.instructions import STRIP_BYTES, ptx
from solvent.runtime.language import tl


@builtin
def set_up(rows: Any, size: int, barriers: Any, threads: int, _semantic: Any = None) -> None:
    """Zeroes `size` bytes of rows, initializes two mbarriers, and waits until the whole cluster has done so."""
    text = (
        ".reg .b32 at, word; .reg .pred live; mov.u32 at, %tid.x; setp.lt.u32 live, at, 2;\n"
        "mad.lo.u32 word, at, 8, $2; @live mbarrier.init.shared::cta.b64 [word], 1; shl.b32 at, at, 2;\n"
        f"again: setp.lt.u32 live, at, {size}; add.u32 word, at, $1; @live st.shared.b32 [word], 0;\n"
        f"add.u32 at, at, {4 * threads}; @live bra again;\n"
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;"
    )
    ptx(text, [], [rows, barriers], _semantic)


@builtin
def receive(barrier: Any, phase: Any, size: int, _semantic: Any = None) -> None:
    """Waits until `size` bytes have been sent to this program."""
    text = (
        ".reg .b32 thread; .reg .pred first, done; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;\n"
        f"@first mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [$1], {size};\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; @!done bra again;"
    )
    ptx(text, [], [barrier, phase.to(tl.int32, _semantic=_semantic)], _semantic)


@builtin
def load_vectors(addresses: Any, vectors: int, _semantic: Any = None) -> tuple[Any, ...]:
    """A thread's vectors of consecutive strips, from shared memory."""
    words = [", ".join(f"${4 * i + j}" for j in range(4)) for i in range(vectors)]
    text = "".join(f"ld.shared.v4.b32 {{{w}}}, [${4 * vectors} + {STRIP_BYTES * i}];\n" for i, w in enumerate(words))
    return ptx(text, [tl.int32] * 4 * vectors, [addresses], _semantic)


@builtin
def send(
    values: Any, lanes: Any, addresses: Any, barrier: Any, ranks: Any, programs: int, dtype: Any, _semantic: Any = None
) -> None:
    """Rounds fp32 values, and stores vectors of them in the shared memory of the cluster's programs.

    A thread's vector has the values of every other lane from `lanes` on. A warp has a copy of each vector in as many
    threads as the vector has elements. Each copy goes to the program `ranks`, and to those that many further on.
    """
    elements = 128 // dtype.primitive_bitwidth
    text = ".reg .b32 own, next, lane, rank, at, done, word<4>; .reg .pred live;\n"
    if elements == 4:
        text += "cvt.rna.tf32.f32 own, $1;\n"
    else:
        text += "shfl.sync.down.b32 next, $1, 2, 31, 0xffffffff;\n"
        text += f"cvt.rn.{dtype.name.replace('fp', 'f')}x2.f32 own, next, $1;\n"
    for i in range(4):
        text += f"add.u32 lane, $2, {i * elements // 2}; shfl.sync.idx.b32 word{i}, own, lane, 31, 0xffffffff;\n"
    for first in range(0, programs, elements):
        text += (
            f"add.u32 rank, $5, {first}; setp.lt.u32 live, rank, {programs};\n"
            "mapa.shared::cluster.u32 at, $3, rank; mapa.shared::cluster.u32 done, $4, rank;\n"
            "@live st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
            "[at], {word0, word1, word2, word3}, [done];\n"
        )
    ptx(text, [], [values, lanes, addresses, barrier, ranks], _semantic)
