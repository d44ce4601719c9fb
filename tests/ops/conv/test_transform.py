"""What the conformance tests do not see of the Winograd and FFT solvers."""

import math

import pytest
import torch
from support.helpers import CPU, DEVICE, H100, assert_right, solver
from support.strategies import TRANSFORM_FAMILIES
from torch.utils._python_dispatch import TorchDispatchMode

from solvent.core import registry
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.verification import random_inputs
from solvent.core.options import Options
from solvent.core.solver import Solution
from solvent.ops.conv.cost_model.transform import transform_timer
from solvent.ops.conv.solvers.common.chunks import Chunking
from solvent.ops.conv.solvers.transform import schedule as transform_schedule
from solvent.ops.conv.solvers.transform.schedule import Schedule
from solvent.ops.conv.solvers.transform.winograd import Winograd

DEPTHWISE = "fp32 x=16x64x56x56 w=64x1x{0}x{0} padding={1} groups=64"
SMALL = [
    "fp32 x=2x32x5x4 w=34x16x3x3 padding=1 groups=2",
    "fp32 x=2x14x12x13 w=22x7x7x7 padding=3 groups=2",
    "fp32 x=2x2x12x13:cl w=22x1x9x9 padding=4 groups=2",
    "fp32 x=2x22x12x13 w=2x11x9x9 padding=4 groups=2",
]
each_direction = pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])


def solutions(direction, line, device):
    problem = registry.parse_problem(f"conv {direction} {line}")
    willing = [
        s for s in registry.solvers_for(problem) if s.family in TRANSFORM_FAMILIES and not s.why_not(problem, device)
    ]
    assert willing
    return [Solution(problem, s, config) for s in willing for config in s.all_configs(problem, device).values()]


@each_direction
@pytest.mark.parametrize("line", SMALL)
def test_filters_in_blocks_with_one_box_and_with_many(direction, line, monkeypatch):
    monkeypatch.setattr(Winograd, "uses_kernels", lambda *_: False)
    for solution in solutions(direction, line, DEVICE)[::2]:
        problem, transform = solution.problem, solution.solver.transform(solution.problem)
        with monkeypatch.context() as patch:
            room = Schedule(transform)._filter_bytes((1, 9))
            patch.setattr(
                transform_schedule, "default_limit", lambda _, room=room: room + transform_schedule.LARGE.bytes
            )
            schedule = Schedule(transform)
            assert schedule.block[1] <= 9
            assert schedule.box == transform.tiles
            assert_right([solution, Solution(problem, solution.solver, Chunking(2))], DEVICE)


@each_direction
@pytest.mark.parametrize(
    "line",
    [
        "fp32 x=256x64x224x224 w=64x64x3x3 padding=1",
        "fp64 x=1x4096x7x7 w=4096x4096x3x3 padding=1",
        "fp32 x=1x3x20000x20000 w=3x1x101x101 groups=3",
        "fp32 x=8x512x56x56 w=512x512x13x13 padding=6",
        "fp32 x=1x1x100000000 w=1x1x50000",
        "fp64 x=1x8x200x200x200 w=8x8x15x15x15",
    ],
)
def test_the_workspace_is_bounded(direction, line):
    for device in (CPU, H100):
        for solution in solutions(direction, line, device):
            assert solution.plan(device).workspace_bytes <= solution.problem.memory_bytes + 64 * 2**20


@pytest.mark.parametrize(
    ("name", "line", "device", "reason"),
    [
        ("winograd.f2_fwd", "fp32 x=1x64x9x9 w=64x64x3x3 stride=2", CPU, "stride 1"),
        ("winograd.f4_fwd", "fp32 x=1x3x9x9 w=64x3x3x3", CPU, "16 input and output channels"),
        ("winograd.f4_fwd", "fp16 x=1x64x9x9 w=64x64x3x3", H100, "tensor cores"),
        ("winograd.f4_fwd", "tf32 x=1x64x9x9 w=64x64x3x3", H100, "tensor cores"),
        ("fft.fwd", "bf16 x=8x64x56x56 w=64x64x9x9", H100, "tensor cores"),
        ("fft.fwd", "fp32 x=1x64x9x9 w=64x64x3x3", CPU, "25 taps"),
        ("fft.fwd", "fp32 x=8x3x224x224 w=64x3x7x7 stride=2", CPU, "25 taps"),
        ("fft.fwd", "fp32 x=8x256x7x7 w=256x256x7x7", CPU, "more work"),
        ("fft.fwd", "fp32 x=1x1x9 w=1x1x25 dilation=1000000 padding=12000000", CPU, "workspace"),
    ],
)
def test_refusals(name, line, device, reason):
    assert reason in solver(f"conv.{name}").why_not(registry.parse_problem(f"conv fwd {line}"), device)


@each_direction
@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize("line", [DEPTHWISE.format(15, 7), "fp32 x=16x256x14x14 w=256x256x3x3 padding=1"])
def test_no_transform_is_chosen_without_a_measurement(direction, device, vendor, line):
    """Programs rely on a direct sum's exact zeros, as when they dilate a mask."""
    problem = registry.parse_problem(f"conv {direction} {line}")
    first = candidates(problem, device, Options(switches=(("vendor", vendor),)))[0]
    assert first.solver.family not in TRANSFORM_FAMILIES
    assert (first.solver.family == "vendor") == vendor


def test_the_estimated_time_of_fft_hardly_depends_on_the_filter():
    small, large = (solutions("fwd", DEPTHWISE.format(taps, taps // 2), CPU)[0] for taps in (7, 31))
    times = [transform_timer(s.problem, s.solver, CPU)(s.config) for s in (small, large)]
    assert times[0] < times[1] < 2 * times[0]


@pytest.mark.parametrize("line", SMALL)
def test_a_nan_reaches_its_receptive_field_and_stays_in_its_image_and_group(line):
    for solution in solutions("fwd", line, DEVICE):
        x, w = random_inputs(solution.problem, DEVICE)
        x[0, 0, 3, 3] = math.nan
        (y,) = solution.build(DEVICE)(x, w)
        first, second = y[0].chunk(2)
        assert first[:, 2:5, 2:5].isnan().all()
        assert torch.cat([second, y[1]]).isfinite().all()


class _OnlyMeta(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        assert all(a.is_meta for a in arguments if isinstance(a, torch.Tensor)), operator
        return operator(*arguments, **(keywords or {}))


@each_direction
@pytest.mark.parametrize("line", SMALL[:3])
def test_no_tensor_comes_from_the_host_and_no_value_goes_to_it(direction, line, monkeypatch):
    monkeypatch.setattr(Winograd, "uses_kernels", lambda *_: False)
    solution = solutions(direction, line, H100)[0]
    plan, problem = solution.plan(H100), solution.problem
    tensors = (
        [torch.empty_strided(spec.shape, spec.strides, device="meta") for spec in specs]
        for specs in (problem.inputs, problem.outputs)
    )
    with _OnlyMeta():
        plan.run(*tensors, torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="meta"))


@pytest.mark.gpu
@each_direction
@pytest.mark.parametrize("line", SMALL)
def test_a_graph_replays_on_new_data(direction, line):
    for solution in solutions(direction, line, DEVICE):
        invoker, inputs = solution.build(DEVICE), random_inputs(solution.problem, DEVICE)
        invoker(*inputs)  # the FFT library makes its plans
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            (captured,) = invoker(*inputs)
        inputs[0].neg_()
        graph.replay()
        assert torch.equal(captured, invoker(*inputs)[0])


@each_direction
@pytest.mark.parametrize("vendor", [True, False])
@pytest.mark.parametrize(
    ("device", "line"),
    [
        (CPU, DEPTHWISE.format(31, 15).replace("fp32", "fp16")),
        (H100, "fp32 x=32x256x14x14:cl w=256x256x3x3:cl padding=1"),  # Winograd wins its shipped record
        (H100, "fp32 x=24x256x14x14:cl w=256x256x3x3:cl padding=1"),
    ],
    ids=["cpu", "recorded", "similar"],
)
@pytest.mark.usefixtures("shipped")
def test_neither_an_estimate_nor_a_shipped_record_chooses_a_transform(direction, vendor, device, line):
    problem = registry.parse_problem(f"conv {direction} {line}")
    ranker = Ranker(problem, device, Options(switches=(("vendor", vendor),)))
    assert ranker.ranking()[0].solution.solver.keeps_zeros
    assert ranker.untuned().solver.keeps_zeros


@pytest.mark.usefixtures("shipped")
def test_a_switch_lets_a_shipped_record_choose_a_transform():
    problem = registry.parse_problem("conv fwd fp32 x=32x256x14x14:cl w=256x256x3x3:cl padding=1")
    first, *_ = Ranker(problem, H100, Options(switches=(("conv.winograd", True),))).ranking()
    assert (first.solution.solver.family, first.source) == ("winograd", "system-db")


def test_a_nan_stays_in_its_plane():
    problem = registry.parse_problem("conv fwd fp32 x=3x2x9x9 w=2x1x11x11 padding=5 groups=2")
    x, w = (torch.ones(spec.shape) for spec in problem.inputs)
    x[1, 0, 0, 0] = torch.nan
    (y,) = registry.solution(problem, CPU, "conv.fft.planes_fwd").build(CPU)(x, w)
    assert y.isnan().any((2, 3)).tolist() == [[False, False], [True, False], [False, False]]


def test_the_estimated_lead_of_whole_planes_over_the_vendor_shrinks_with_the_image():
    def lead(fields):
        problem, model = registry.parse_problem(f"conv fwd fp32 {fields} groups=32"), registry.cost_model("conv")
        vendor, planes = (
            model.timer(problem, solver(f"conv.{n}"), CPU)(None) for n in ("vendor.fwd", "fft.planes_fwd")
        )
        return vendor / planes

    assert lead("x=4x32x56x56 w=32x1x31x31 padding=15") > 8 * lead("x=4x32x14x14 w=32x1x27x27 padding=13")
