"""The direct launcher: the bytes that it hands to the driver, and cooperative and cluster launches."""

import itertools
import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import mock_driver
from support.helpers import DEVICE, INTERPRETED, KERNEL_DEVICE, run_with_assembly

from solvent.errors import NotApplicableError
from solvent.runtime import compiler, cuda_driver, device, language
from solvent.runtime.language import jit
from solvent.runtime.launch import SCALAR, Launch, Pointer

if language.UNAVAILABLE:
    pytest.skip(language.UNAVAILABLE, allow_module_level=True)

from support.grid_kernels import cluster_launch, grid_launch

CHIP = device.target("sm_90", 10)
needs_nvidia = pytest.mark.skipif(not DEVICE.is_nvidia, reason="needs an NVIDIA GPU")
needs_clusters = pytest.mark.skipif(DEVICE.capability < 90, reason="needs sm_90")


@jit
def nothing(tensors, count):
    pass


@pytest.fixture
def driver(monkeypatch):
    binary = SimpleNamespace(name="nothing", metadata=SimpleNamespace(num_warps=4, shared=1000))
    monkeypatch.setattr(compiler, "load", lambda *_: (binary, 0x7000))
    return mock_driver.install(monkeypatch)


def launched(driver, programs=16, **options):
    launch = Launch(nothing, CHIP, programs, [()], {"count": 1}, reserved_bytes=24, **options)
    launch.prepare()
    launch()
    return driver.launches[-1]


def test_a_call_fills_in_addresses_and_scalars_in_order(driver):
    plain, shifted = Pointer(torch.float32, 4), Pointer(torch.float32, 4, 256)
    launch = Launch(nothing, CHIP, 3, [(plain, None, (SCALAR, shifted), plain)], {"count": -7})
    launch.prepare()
    a, b, c = (torch.empty(1) for _ in range(3))
    launch(a, None, 0.5, b, c)
    expected = struct.pack("PdPPiPP", a.data_ptr(), 0.5, b.data_ptr() + 256, c.data_ptr(), -7, 0, 0)
    assert [each.parameters for each in driver.launches] == [expected]
    assert not driver.queries


def test_tritons_launcher_gets_the_values_in_the_kernels_own_tuples(driver, monkeypatch):
    calls = []
    binary = SimpleNamespace(run=lambda *arguments: calls.append(arguments), function=1, packed_metadata=2)
    monkeypatch.setattr(compiler, "load", lambda *_: (binary, None))
    launch = Launch(nothing, CHIP, 3, [(None, (SCALAR, Pointer(torch.float32, 4, 256)))], {"count": -7})
    launch.prepare()
    launch(None, 0.5, tensor := torch.empty(1))
    head = (3, 1, 1, mock_driver.STREAM, 1, 2, None, None, None)
    assert calls == [(*head, (None, (0.5, tensor.data_ptr() + 256)), -7)]


IN_C = """
#include <stdio.h>
#include <string.h>
#include "cuda.h"
#define SHOW(x) for (size_t i = 0; i < sizeof x; i++) printf("%02x", ((unsigned char *)&x)[i]); puts("")
int main(void) {
    CUlaunchAttribute a[3]; CUlaunchConfig c;
    memset(a, 0, sizeof a); memset(&c, 0, sizeof c);
    a[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    a[0].value.programmaticStreamSerializationAllowed = 1;
    a[1].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE; a[1].value.cooperative = 1;
    a[2].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    a[2].value.clusterDim.x = 16; a[2].value.clusterDim.y = a[2].value.clusterDim.z = 1;
    c.gridDimX = 16; c.blockDimX = 128; c.gridDimY = c.gridDimZ = c.blockDimY = c.blockDimZ = 1;
    c.sharedMemBytes = 1024; c.hStream = (CUstream)0x5000; c.numAttrs = 3;
    int constants[] = {CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH};
    SHOW(c); SHOW(a[0]); SHOW(a[1]); SHOW(a[2]); SHOW(constants);
}
"""


def test_a_launch_has_the_bytes_that_cudas_header_gives_it(driver, tmp_path):
    include = Path(language.triton.__file__).parent / "backends" / "nvidia" / "include"
    if not (shutil.which("cc") and (include / "cuda.h").exists()):
        pytest.skip("needs a C compiler and cuda.h")
    subprocess.run(["cc", "-xc", f"-I{include}", "-o", tmp_path / "show", "-"], input=IN_C.encode(), check=True)
    config, *attributes, constants = map(bytes.fromhex, subprocess.check_output(tmp_path / "show", text=True).split())
    launch = launched(driver, overlaps=True, cooperative=True, cluster=16)
    assert launch.raw[:40] + bytes(8) + launch.raw[48:] == config  # but for the attributes' address
    assert launch.attributes == attributes
    non_portable, cooperative = struct.unpack("2i", constants)
    assert driver.function_attributes == [(non_portable, 1)]
    assert cooperative == cuda_driver._COOPERATIVE_LAUNCH


@pytest.mark.parametrize(("overlaps", "cooperative", "cluster"), [*itertools.product([0, 1], [0, 1], [1, 4])])
def test_a_launch_has_only_the_attributes_that_it_asks_for(driver, overlaps, cooperative, cluster):
    launch = launched(driver, overlaps=bool(overlaps), cooperative=bool(cooperative), cluster=cluster)
    expected = [(6, 1, 0, 0)] * overlaps + [(2, 1, 0, 0)] * cooperative + [(4, 4, 1, 1)] * (cluster > 1)
    assert [struct.unpack_from("i4x3I", each) for each in launch.attributes] == expected
    assert (launch.grid, launch.block, launch.shared) == ([16, 1, 1], [128, 1, 1], 1024)
    assert not driver.function_attributes


def test_an_old_driver_gets_a_cooperative_launch_without_pdl(driver):
    driver.version = 12020
    assert [each[0] for each in launched(driver, overlaps=True, cooperative=True).attributes] == [2]


def test_a_grid_may_fill_the_gpu(driver):
    assert launched(driver, 20, cooperative=True).grid[0] == 20
    assert launched(driver, 64, cooperative=True, cluster=4).grid[0] == 64
    assert launched(driver, 4000, cluster=4).grid[0] == 4000
    by_blocks, by_clusters, _ = driver.queries
    assert by_blocks == (by_clusters.block[0], by_clusters.shared) == (128, 1024)


@pytest.mark.parametrize(
    ("facts", "programs", "options", "reason"),
    [
        ({}, 21, {"cooperative": True}, "needs 21 programs resident at once, and sm_90 holds 20"),
        ({}, 68, {"cooperative": True, "cluster": 4}, "needs 68 programs resident at once, and sm_90 holds 64"),
        ({"clusters": 0}, 8, {"cluster": 4}, "needs 4 programs resident at once"),
        ({"clusters": None}, 16, {"cluster": 16}, "cannot run in clusters of 16.*CUDA error 912"),
        ({"is_cooperative": 0}, 1, {"cooperative": True}, "the driver of sm_90 lacks"),
        ({}, 10, {"cluster": 4}, "divides the grid's 10, not 4"),
        ({}, 32, {"cluster": 32}, "1 to 16 programs"),
        ({}, 32, {"cluster": 0}, "1 to 16 programs"),
    ],
)
def test_what_cannot_be_resident_is_refused_before_any_launch(driver, facts, programs, options, reason):
    vars(driver).update(facts)
    with pytest.raises(NotApplicableError, match=reason):
        launched(driver, programs, **options)
    assert not driver.launches


def test_other_chips_and_the_interpreter_are_refused():
    for chip in [device.target("gfx942"), *[KERNEL_DEVICE] * INTERPRETED]:
        with pytest.raises(NotApplicableError, match=f"cooperative launch needs an NVIDIA GPU, not {chip.name}"):
            grid_launch(chip, 2)
    for chip in [device.target("sm_80"), device.target("gfx942"), *[KERNEL_DEVICE] * INTERPRETED]:
        with pytest.raises(NotApplicableError, match=f"sm_90 or later, not {chip.name}"):
            cluster_launch(chip, 2, 2)


@pytest.mark.parametrize("options", [{"cooperative": True}, {"cluster": 2}])
def test_tritons_launcher_is_refused(driver, monkeypatch, options):
    monkeypatch.setattr(compiler, "load", lambda *_: (SimpleNamespace(name="nothing"), None))
    with pytest.raises(NotApplicableError, match="needs Triton's launcher"):
        launched(driver, **options)


def test_the_compiler_leaves_the_cluster_size_to_the_launch():
    result = run_with_assembly("grid_kernels.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("griddepcontrol.wait") == result.stdout.count("%ctaid.x") == 2
    assert not any(word in result.stdout for word in ("reqnctapercluster", "maxclusterrank", "%clusterid"))


def run_three_times(launch, tensors, captured):
    launch.prepare()
    if not captured:
        for _ in range(3):
            launch(*tensors)
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):
            launch(*tensors)
    graph.replay()


@pytest.mark.gpu
@needs_nvidia
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("overlaps", "cluster"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_a_grid_barrier(captured, overlaps, cluster):
    if (overlaps or cluster > 1) and DEVICE.capability < 90:
        pytest.skip("needs sm_90")
    start = torch.arange(2 * DEVICE.num_sms, dtype=torch.int32, device="cuda")
    values, posted, arrivals = start.clone(), torch.full_like(start, -1), start.new_zeros(1)
    run_three_times(grid_launch(DEVICE, len(start), overlaps, cluster=cluster), (values, posted, arrivals), captured)
    assert torch.equal(values, start.roll(-3))
    assert arrivals.item() == 3 * len(start)


@pytest.mark.gpu
@needs_nvidia
def test_a_grid_too_large_for_the_gpu_is_refused():
    with pytest.raises(NotApplicableError, match="resident at once"):
        grid_launch(DEVICE, 64 * DEVICE.num_sms).prepare()


@pytest.mark.gpu
@needs_clusters
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("overlaps", "cluster"), [(False, 2), (True, 4), (False, 8), (False, 16)])
def test_a_cluster_shares_its_shared_memory(captured, overlaps, cluster):
    if cluster > 8 and DEVICE.capability != 90:
        pytest.skip("that size is not portable")
    start = torch.arange(cluster * DEVICE.num_sms, dtype=torch.int32, device="cuda")
    values, ranks = start.clone(), torch.full_like(start, -1)
    run_three_times(cluster_launch(DEVICE, len(start), cluster, overlaps), (values, ranks), captured)
    assert torch.equal(ranks, start % cluster)
    assert torch.equal(values.view(-1, cluster), start.view(-1, cluster).roll(-3, 1))
