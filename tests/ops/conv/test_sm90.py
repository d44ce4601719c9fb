"""The library of Hopper instances: its one path, its refusals, and its kernels."""

import json
import math
import os
from dataclasses import replace

import pytest
import torch
from support.helpers import (
    H100,
    KERNEL_DEVICE,
    ROOT,
    THOROUGH,
    assert_right,
    listed_lines,
    listed_solutions,
    run_with_assembly,
    solver,
)

from solvent.core import registry
from solvent.core.db import database
from solvent.core.db.records import Entry, Record
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.find import Outcome
from solvent.core.measure.verification import Checker, random_inputs
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.errors import NotApplicableError
from solvent.kernels import sm90
from solvent.runtime import device, indexing, language

pytestmark = pytest.mark.skipif(bool(language.NO_GLUON), reason=str(language.NO_GLUON))
runs = pytest.mark.skipif(bool(sm90.why_unavailable(KERNEL_DEVICE)), reason="needs Hopper, or the interpreter")

LIST = ROOT / "tests" / "data" / "instances.txt"
LISTED = [] if language.NO_GLUON else listed_solutions(LIST, H100)
SOLVERS = [s for s in registry.solvers("conv") if s.family == "hopper"]
LAYER = "x=8x64x28x28:cl w=64x64x3x3:cl padding=1"


def families(problem, chip):
    return {solution.solver.family for solution in candidates(problem, chip, Options())}


@runs
@pytest.mark.every_kernel
@pytest.mark.parametrize("solution", LISTED, ids=str)
def test_listed_instances(solution):
    assert_right([solution], KERNEL_DEVICE)


@pytest.mark.gpu
@runs
@pytest.mark.parametrize(
    ("name", "instance"), [(name, i) for name in ("fwd", "wrw") for i in solver(f"conv.hopper.{name}").instances]
)
def test_every_instance(name, instance):
    """No size fills its last tile, and unless the sum is split, each program takes several."""
    x = "1x136x9x9" if "split=1" in instance else "23x136x61x53"
    weights = "72x136x1x3" if "wrw" in name and "load=row" in instance else "72x136x3x3"
    weights = "200x136x3x3" if "multicast" in instance else weights
    problem = parse_problem(f"conv {name} bf16 x={x}:cl w={weights}:cl padding=1")
    owner = solver(f"conv.hopper.{name}")
    if reason := owner.why_not_config(problem, KERNEL_DEVICE, instance):
        pytest.skip(reason)
    assert_right([Solution(problem, owner, owner.instances[instance])], KERNEL_DEVICE)


@runs
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("thin_fwd", "x=1x3x6x15:cl w=8x3x1x3:cl stride=2"),
        ("fwd", "x=1x32x2x9:cl w=16x16x1x2:cl groups=2"),
        ("planar_fwd", "x=1x8x2x16 w=8x8x1x3"),
    ],
)
def test_an_infinity_reaches_only_its_own_outputs(name, layer):
    """Loads take in neighbouring pixels and channels, which zeros in the weights would not cancel."""
    problem = parse_problem(f"conv fwd fp16 {layer}")
    x, w = random_inputs(problem, KERNEL_DEVICE)
    x[0, -1, 0, 7] = math.inf
    (result,) = solver(f"conv.hopper.{name}").build(problem, KERNEL_DEVICE)(x, w)
    expected = torch.nn.functional.conv2d(
        x.cpu().double(), w.cpu().double(), None, problem.stride, 0, 1, problem.groups
    )
    assert not expected.isfinite().all()
    assert torch.equal(result.isfinite().cpu(), expected.isfinite())


@runs
@pytest.mark.parametrize(("chunks", "pixels"), [(2, 128), (3, 32), (8, 32)])
def test_a_cluster_sums_any_number_of_splits(chunks, pixels):
    chip = KERNEL_DEVICE if KERNEL_DEVICE.is_gpu else replace(KERNEL_DEVICE, num_sms=18)
    problem = parse_problem(f"conv fwd fp16 x=1x{64 * chunks - 8}x{pixels - 3}:cl w=40x{64 * chunks - 8}x1")
    config = f"load=im2col,m=64,n={pixels},bytes=128,turns=1,split=1"
    solution = registry.solution(problem, chip, "conv.hopper.fwd", config)
    assert len(solution.specializations(H100)) == 1
    assert_right([solution], chip)


@runs
@pytest.mark.parametrize(
    ("load", "line"),
    [
        ("im2col", "fwd fp16 x=2x16x5x7 w=24x16x2x1 residual=2x24x4x7"),
        ("patch", "bwd bf16 x=2x16x9x7:cl w=16x16x4x3:cl stride=2"),
    ],
)
def test_64_bit_offsets(load, line, monkeypatch):
    """The kernels for outputs past 2^31 elements, forced onto small problems."""
    monkeypatch.setattr(indexing, "INDEX_64_FROM", 0)
    problem, config = parse_problem(f"conv {line}"), f"load={load},m=64,n=128,bytes=32,turns=1,split=0"
    assert_right([registry.solution(problem, KERNEL_DEVICE, f"conv.hopper.{problem.direction}", config)], KERNEL_DEVICE)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@runs
@pytest.mark.parametrize(
    "line",
    [
        "fwd fp16 x=2x16x5800x5800:cl w=64x16x3x3:cl padding=1",
        "fwd fp16 x=1x64x5800x5800:cl w=16x64x1x1",
        "fwd bf16 x=9x16x2000x2000 w=64x16x1x1",
        "bwd fp16 x=9x64x2000x2000:cl w=16x64x2x2:cl stride=2",
    ],
)
def test_tensors_with_more_than_two_billion_elements(line):
    problem = parse_problem(f"conv {line}")
    if Checker.memory_bytes(problem) > torch.cuda.mem_get_info()[0]:
        pytest.skip("the GPU has too little free memory")
    try:
        assert_right([registry.solution(problem, KERNEL_DEVICE, f"conv.hopper.{problem.direction}")], KERNEL_DEVICE)
    finally:
        torch.cuda.empty_cache()


def share_of_this_triton():
    """The listed lines go round the supported Tritons. Each also gets the smallest tile for a kernel that it lacks."""
    lines, count = dict(zip(LISTED, listed_lines(LIST), strict=True)), len(language.TESTED_RELEASES)
    turn = language.TESTED_RELEASES.index(min(language.RELEASE, language.TESTED_RELEASES[-1]))
    chosen, seen = LISTED[turn::count], set()
    for solution in [*chosen, *sorted(LISTED, key=lambda s: s.problem.primitive == "conv" and s.config.m * s.config.n)]:
        kernels = {specialization.kernel for specialization in solution.specializations(H100)}
        if solution in chosen or kernels - seen:
            yield lines[solution]
        seen |= kernels


def test_instances_compile_with_this_triton(tmp_path):
    assert language.VERSION.startswith(os.environ.get("EXPECTED_TRITON", ""))
    listed = tmp_path / "instances.txt"
    listed.write_text(LIST.read_text() if THOROUGH else "\n".join(share_of_this_triton()))
    result = run_with_assembly("compile_for.py", "sm_90", listed)
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert {"sm90_fprop_dgrad", "sm90_wgrad", "pad_rows", "finish_split_k"} <= {record["kernel"] for record in records}
    for record in records:
        assert record["plain"], record
        assert record["declared"] == record["passed"], record
        assert record["shared"] <= H100.shared_bytes, record
        if record["kernel"].startswith("sm90"):
            assert {"wgmma", "setmaxnreg"} <= set(record["features"]), record
            assert "cp.async" in record["features"] or record["kernel"] == "sm90_stem_fprop", record


def test_ci_compiles_with_every_triton_that_is_claimed():
    scripts = (ROOT / ".ci" / "check-gluon").read_text() + (ROOT / "constraints.txt").read_text()
    assert all(f"triton=={major}.{minor}." in scripts for major, minor in language.TESTED_RELEASES)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100", "gfx942"])
def test_other_chips_get_a_reason_and_other_solvers(arch):
    problem, chip = parse_problem(f"conv fwd fp16 {LAYER}"), device.target(arch)
    assert solver("conv.hopper.fwd").why_not(problem, chip) == f"needs a Hopper GPU (sm_90), not {arch}"
    assert families(problem, H100) - families(problem, chip) == {"hopper"}


def test_another_gluon_gets_a_reason_and_other_solvers(monkeypatch):
    problem = parse_problem(f"conv fwd fp16 {LAYER}")
    monkeypatch.setattr(language, "NO_GLUON", "needs the Gluon of another Triton")
    assert solver("conv.hopper.fwd").why_not(problem, H100) == language.NO_GLUON
    assert "igemm" in families(problem, H100)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (f"fp32 {LAYER}", "has no fp32 instance"),
        (f"fp64 {LAYER}", "has no fp64 instance"),
        ("fp16 x=2200x8x700x700:cl w=8x8x3x3:cl", "64-bit indices"),
        ("fp16 x=8x12x9x9:cl w=12x4x3x3:cl groups=3", "group"),
    ],
)
@pytest.mark.parametrize("owner", SOLVERS, ids=str)
def test_a_refusal_names_its_own_solver(owner, line, reason):
    problem = parse_problem(f"conv {owner.direction} {line}")
    if "tf32" in owner.id and not owner.takes_type(problem):
        reason = "has no fp.. instance"
    with pytest.raises(NotApplicableError, match=f"^{owner.id} does not apply.*({reason}|needs channels first)"):
        owner.build(problem, H100)
    assert "hopper" not in families(problem, H100)


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_a_copy_too_large_to_launch_is_a_refusal(direction):
    problem = parse_problem(f"conv {direction} fp16 x=1x1x300000000 w=1x1x3")
    assert "does not fit" in solver(f"conv.hopper.thin_{direction}").why_not(problem, H100)
    assert "igemm" in families(problem, H100)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ("x=64x256x28x28:cl w=256x256x3x3:cl", "conv.hopper.fwd (load=im2col,m=128,n=128,"),
        ("x=1x512x7x7:cl w=512x512x3x3:cl", "conv.hopper.fwd (load=im2col,m=64,n=64,"),
        ("x=32x3x224x224:cl w=64x3x7x7:cl stride=2", "conv.hopper.stem_fwd"),
        ("x=4x64x40x40x40:cl w=64x64x3x3x3:cl padding=18 dilation=18", "conv.igemm.fwd"),
    ],
)
def test_the_choice_without_records(layer, expected):
    assert str(candidates(parse_problem(f"conv fwd fp16 {layer}"), H100, Options())[0]).startswith(expected)


def test_miopens_switch_for_implicit_gemm_covers_these_kernels(monkeypatch):
    monkeypatch.setenv("MIOPEN_DEBUG_CONV_IMPLICIT_GEMM", "0")
    assert families(parse_problem(f"conv fwd fp16 {LAYER}"), H100) == {"gemm"}


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_an_id_is_looked_up_among_all_valid_instances(direction, caplog):
    problem, owner = (
        parse_problem(f"conv {direction} fp16 x=8x64x99:cl w=64x64x3:cl"),
        solver(f"conv.hopper.{direction}"),
    )
    valid = owner.all_configs(problem, H100)
    untuned = list(valid)[-1]
    assert valid[untuned] not in [*owner.configs(problem, H100), *owner.search_space(problem, H100)]
    assert str(registry.solution(problem, H100, owner.id, untuned).config) == untuned

    patch = next(name for name in owner.instances if "load=patch" in name)
    with pytest.raises(NotApplicableError, match=f"^{owner.id} with the config {patch} .* a patch needs two axes"):
        registry.solution(problem, H100, owner.id, patch)
    with pytest.raises(NotApplicableError, match=f"^{owner.id} with the config m=7 does not exist"):
        registry.solution(problem, H100, owner.id, "m=7")

    entry = Entry(owner.id, untuned, "", "", Outcome.VERIFIED, 2e-6)
    database.add(Record(H100.identity, str(problem), (entry, replace(entry, config="m=7", seconds=1e-6))))
    stored = [r.solution for r in Ranker(problem, H100, Options()).ranking() if r.source == "user-db"]
    assert [str(solution.config) for solution in stored] == [untuned]
    assert f"{owner.id} with the config m=7" in caplog.text


@pytest.mark.parametrize(
    ("line", "name", "kernels"),
    [
        (f"fwd fp16 {LAYER}", "fwd", ["sm90_fprop_dgrad"]),
        (f"bwd fp16 {LAYER}", "bwd", ["sm90_fprop_dgrad"]),
        ("fwd fp16 x=8x64x64x64 w=64x64x3x3:cl y=8x64x62x62", "planar_fwd", ["sm90_fprop_dgrad"]),
        ("wrw fp16 x=8x64x64x256 w=64x64x3x3 padding=1", "planar_wrw", ["sm90_wgrad", "reduce_split_k"]),
        ("fwd fp16 x=8x3x224x224:cl w=768x3x16x16:cl stride=16", "thin_fwd", ["sm90_fprop_dgrad"]),
    ],
)
def test_what_can_be_read_in_place_is_not_copied(line, name, kernels):
    specializations = registry.solution(parse_problem(f"conv {line}"), H100, f"conv.hopper.{name}").specializations(
        H100
    )
    assert [specialization.kernel.fn.__name__ for specialization in specializations] == kernels
