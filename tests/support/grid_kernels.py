"""Kernels whose programs depend on each other. As a script, it compiles them for sm_90 and prints their PTX."""

import torch

from solvent.runtime import compiler, device
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Launch, Pointer
from solvent.runtime.overlap import gdc_launch_dependents, wait_for_earlier

INTEGERS = Pointer(torch.int32, 4)


@jit
def across_the_grid(values, posted, arrivals, USE_PDL: tl.constexpr):
    """Each program takes the value of the next, after a grid barrier. `arrivals` counts on from launch to launch."""
    me, count = tl.program_id(0), tl.num_programs(0)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    tl.store(posted + me, tl.load(values + me))
    tl.debug_barrier()
    goal = (tl.atomic_add(arrivals, 1, sem="acq_rel") // count + 1) * count
    spins = 0  # bounded, so that a fault fails the test and does not hang it
    while (tl.atomic_add(arrivals, 0, sem="acquire") < goal) & (spins < 2**20):
        spins += 1
    tl.debug_barrier()
    tl.store(values + me, tl.load(posted + (me + 1) % count, volatile=True))


@jit
def across_the_cluster(values, ranks, USE_PDL: tl.constexpr):
    """Each program takes the value of the next in its cluster, from that program's shared memory."""
    me = tl.program_id(0)
    wait_for_earlier(USE_PDL)
    gdc_launch_dependents(USE_PDL)
    rank, value = tl.inline_asm_elementwise(
        """{
        .shared .align 4 .b32 cell; .reg .b32 at, other, size;
        mov.u32 at, cell; st.shared.b32 [at], $2;
        barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 $0, %cluster_ctarank; mov.u32 size, %cluster_nctarank;
        add.u32 other, $0, 1; rem.u32 other, other, size;
        mapa.shared::cluster.u32 at, at, other; ld.shared::cluster.b32 $1, [at];
        barrier.cluster.arrive; barrier.cluster.wait;
        }""",
        "=r,=r,r",
        [tl.load(values + me)],
        (tl.int32, tl.int32),
        False,
        1,
    )
    tl.store(values + me, value)
    tl.store(ranks + me, rank)


def grid_launch(chip, programs, overlaps=False, **options):
    arguments = {"USE_PDL": overlaps}
    return Launch(
        across_the_grid, chip, programs, [INTEGERS] * 3, arguments, overlaps=overlaps, cooperative=True, **options
    )


def cluster_launch(chip, programs, cluster, overlaps=False):
    arguments = {"USE_PDL": overlaps}
    return Launch(across_the_cluster, chip, programs, [INTEGERS] * 2, arguments, overlaps=overlaps, cluster=cluster)


if __name__ == "__main__":
    h100 = device.target("sm_90")
    for launch in (grid_launch(h100, 4, overlaps=True), cluster_launch(h100, 4, 2, overlaps=True)):
        print(compiler.compile_specialization(launch.specialization).asm["ptx"])
