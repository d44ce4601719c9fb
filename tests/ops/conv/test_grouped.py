"""The depthwise and grouped solvers, beyond what the conformance suite asks of all."""

import itertools
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    H100,
    KERNEL_DEVICE,
    QUICK_COMPILING,
    ROOT,
    THOROUGH,
    assert_right,
    listed_lines,
    listed_problems,
    run_with_assembly,
)

from solvent.core import registry
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.workspace_limit import default_limit
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.ops.conv.solvers.grouped import stencil
from solvent.ops.conv.solvers.grouped.layout import LaneLayout
from solvent.ops.conv.solvers.grouped.solver import GroupedSolver
from solvent.runtime import device, language

pytestmark = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))

LISTED = listed_problems(ROOT / "tests" / "data" / "grouped.txt")
GEOMETRIES = st.tuples(st.integers(1, 7), st.integers(1, 4), st.integers(0, 9), st.integers(1, 4))


def owner(problem, chip=KERNEL_DEVICE):
    (solver,) = (
        s for s in registry.solvers_for(problem) if isinstance(s, GroupedSolver) and not s.why_not(problem, chip)
    )
    return solver


@pytest.mark.parametrize(("turn", "problem"), list(enumerate(LISTED)), ids=str)
def test_each_form_in_few_long_segments(turn, problem, monkeypatch):
    """Left alone, a small problem would give each lane a single row. The interpreter gets one config of each."""
    solver = owner(problem)
    configs = [
        *dict.fromkeys(
            replace(config, warps_per_sm=8) for config in solver.all_configs(problem, KERNEL_DEVICE).values()
        )
    ]
    for i, config in enumerate(configs):
        if KERNEL_DEVICE.is_gpu or i == turn % len(configs):
            segments = 2 + (turn + i) % 2
            monkeypatch.setattr(LaneLayout, "_items_for", lambda self, _, n=segments: n * self.positions)
            assert_right([Solution(problem, solver, config)], KERNEL_DEVICE)


def meetings(geometry, backward, source_size, out_size):
    """By the definition: each output, source and tap that meet."""
    taps, stride, padding, dilation = geometry
    x_size, y_size = (out_size, source_size) if backward else (source_size, out_size)
    pairs = ((y, y * stride - padding + tap * dilation, tap) for y in range(y_size) for tap in range(taps))
    return sorted((x, y, tap) if backward else (y, x, tap) for y, x, tap in pairs if 0 <= x < x_size)


@given(GEOMETRIES, st.booleans(), st.integers(1, 12), st.integers(1, 12))
def test_a_sliding_window_over_stacked_images_joins_the_rows_of_each_and_no_others(
    geometry, backward, source_size, out_size
):
    sliding_window = stencil.sliding_window(geometry, backward)
    (first, period), (spacing, origin, outputs, advance, _, terms) = (
        sliding_window.period(source_size, out_size),
        sliding_window.stencil,
    )
    found = []
    for step, residue, term in itertools.product(range(3 * period), range(spacing), terms):
        (image, unit), (out_image, out_unit) = divmod(step, period), divmod(step + term.output // outputs, period)
        source = residue + origin + spacing * ((unit + first) * advance + sliding_window.rows[term.source])
        out = residue + spacing * ((out_unit + first) * outputs + term.output % outputs)
        if 0 <= source < source_size and 0 <= out < out_size:
            assert image == out_image
            found += [(out, source, term.tap)] * (image == 1)
    assert sorted(found) == meetings(geometry, backward, source_size, out_size)


@given(GEOMETRIES, st.booleans(), st.sampled_from([1, 2, 4, 8]))
def test_an_output_tile_loads_aligned_pieces_that_hold_its_sources(geometry, backward, vector_width):
    output_tile = stencil.output_tile(geometry, backward, 8, vector_width, may_space=False)
    assert all(vector_width % length == first % length == 0 for first, length in output_tile.pieces)
    for pieces in (output_tile.pieces, stencil.spans(output_tile.pieces) if vector_width == 1 else output_tile.pieces):
        offsets = [first + i for first, length in pieces for i in range(length)]
        found = sorted(
            (t.output, offsets[t.source], t.tap) for t in output_tile.stencil.terms if offsets[t.source] >= 0
        )
        assert found == meetings(geometry, backward, 100, output_tile.stencil.outputs)


@pytest.mark.parametrize("layer", ["x=3x4x3x4{} w=4x1x3x3 groups=4", "x=3x32x3x4{} w=32x16x3x3 groups=2"])
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_a_nan_stays_in_its_image_and_its_tile_of_channels(layer, layout):
    problem = parse_problem(f"conv fwd fp16 {layer.format(layout)} padding=1")
    x, w = (
        torch.empty_strided(s.shape, s.strides, dtype=s.dtype, device=KERNEL_DEVICE.torch_device).fill_(1)
        for s in problem.inputs
    )
    x[1, 0, 2, 3] = torch.nan
    config = replace(owner(problem).configs(problem, KERNEL_DEVICE)[0], warps_per_sm=0)
    (y,) = owner(problem).build(problem, KERNEL_DEVICE, config)(x, w)
    expected = torch.zeros_like(y, dtype=torch.bool)
    expected[1, : problem.w.shape[1], 1:, 2:] = True
    assert torch.equal(y.isnan(), expected)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1030"])
def test_every_layer_has_configs_within_the_workspace_limit(arch):
    chip = device.target(arch, 100)
    if cause := chip.why_no_kernels():
        pytest.skip(cause)
    layers = [
        "x=1x512x2000000{} w=512x1x31 groups=512",
        "x=64x1024x7x7{} w=1024x1x31x31 padding=15 groups=1024",
        "x=2x32x64x64x64{} w=32x1x7x7x7 stride=2 padding=3 groups=32",
        "x=8x3x512x512{} w=192x1x32x32 stride=32 groups=3",
        "x=8x768x500{} w=768x48x128 padding=64 groups=16",
        "x=8x4096x14x14{} w=4096x64x7x7 padding=3 groups=64",
    ]
    for layer, layout, direction in itertools.product(layers, ["", ":cl"], ["fwd", "bwd", "wrw"]):
        problem = parse_problem(f"conv {direction} bf16 {layer.format(layout)}")
        solver = owner(problem, chip)
        plan = solver.plan(problem, chip, solver.configs(problem, chip)[0])
        assert plan.workspace_bytes <= default_limit(problem), problem


@pytest.mark.parametrize(
    ("fields", "vendor", "family"),
    [
        ("w=64x1x3x3 groups=64", False, "depthwise"),
        ("w=64x4x3x3 groups=16", False, "grouped"),
        ("w=64x1x3x3 groups=64", True, "vendor"),
        ("w=64x1x3x3 groups=64 activation=relu", True, "depthwise"),
    ],
)
def test_the_choice_where_nothing_is_measured(fields, vendor, family):
    problem = parse_problem(f"conv fwd fp16 x=8x64x28x28:cl {fields}")
    assert candidates(problem, H100, Options(switches=(("vendor", vendor),)))[0].solver.family == family


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ("fp16 x=2x4x9 w=4x4x3", "needs groups"),
        ("fp16 x=2x130x9 w=4x65x3 groups=2", "2 to 64"),
        ("fp64 x=2x4x9 w=4x2x3 groups=2", "fp64"),
        ("fp16 x=2x4x9 w=4x2x3 groups=2 stride=20000000", "below 16777216"),
    ],
)
def test_a_refusal_names_its_cause(fields, reason):
    problem = parse_problem(f"conv fwd {fields}")
    (solver,) = (s for s in registry.solvers_for(problem) if s.family == "grouped")
    assert reason in solver.why_not(problem, H100)


@pytest.mark.skipif(not THOROUGH and "EXPECTED_TRITON" not in os.environ, reason="left to .ci/check-gluon")
def test_troublesome_configs_compile_with_this_triton():
    listed = ROOT / "tests" / "data" / "grouped-configs.txt"
    result = run_with_assembly("compile_for.py", "sm_90", listed, **QUICK_COMPILING)
    assert result.returncode == 0, result.stderr[-2000:]
    assert result.stdout.count('"grouped_wgrad"') == len(listed_lines(listed))
