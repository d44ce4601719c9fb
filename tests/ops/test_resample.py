"""`interpolate` against PyTorch's, with each family of solvers."""

import pytest
import torch
import torch.nn.functional as F
from support.helpers import CPU, H100, KERNEL_DEVICE, assert_right
from torch.testing import assert_close

from solvent import functional as S
from solvent.core import registry
from solvent.core.solver import Solution
from solvent.errors import UsageError

CALLS = [
    ((2, 3, 26), {"size": 22}),
    ((2, 8, 5, 6), {"scale_factor": 3}),
    ((2, 8, 5, 6), {"scale_factor": (1.1, 2.1)}),
    ((1, 2, 3, 4, 5), {"size": (5, 4, 3), "mode": "nearest-exact"}),
    ((2, 3, 9), {"scale_factor": 1.7, "mode": "linear"}),
    ((2, 3, 9), {"scale_factor": 1.7, "mode": "linear", "recompute_scale_factor": True}),
    ((2, 8, 5, 6), {"size": [17, 1], "mode": "bilinear", "align_corners": True}),
    ((2, 8, 1, 1), {"size": 12, "mode": "bilinear"}),
    ((2, 1, 4, 4), {"size": 4, "mode": "bilinear"}),
    ((1, 4, 3, 4, 5), {"scale_factor": (2, 0.6, 1.5), "mode": "trilinear"}),
    ((2, 4, 5, 6), {"scale_factor": 2.3, "mode": "bicubic"}),
    ((2, 4, 7, 6), {"scale_factor": 0.5, "mode": "area"}),
    ((2, 4, 7), {"size": 3, "mode": "area"}),
    ((2, 4, 7, 6), {"size": 3, "mode": "bilinear", "antialias": True}),
    ((0, 4, 7, 6), {"size": 3}),
]


@pytest.fixture(params=["direct", "composed", "vendor"])
def path(request, monkeypatch):
    if request.param == "direct":
        request.getfixturevalue("kernels")
    if request.param == "vendor":
        monkeypatch.delenv("SOLVENT_VENDOR")
    else:
        monkeypatch.setenv(f"SOLVENT_RESAMPLE_{'COMPOSED' if request.param == 'direct' else 'DIRECT'}", "0")


@pytest.mark.parametrize(("shape", "arguments"), CALLS, ids=str)
@pytest.mark.parametrize("view", ["first", "last", "sliced"])
def test_results_layouts_and_gradients_are_pytorchs(shape, arguments, view, path):
    x = torch.randn(*shape[:-1], shape[-1] * (1 + (view == "sliced")), device=KERNEL_DEVICE.torch_device)
    if view != "first":
        x = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    x = x[..., : shape[-1]].requires_grad_()
    found, expected = S.interpolate(x, **arguments), F.interpolate(x, **arguments)
    assert_close(found, expected, check_stride=True)
    dy = torch.randn_like(expected)
    if arguments.get("mode", "nearest") == "nearest":  # on a GPU, PyTorch's gradient may miss the element that was read
        indices = F.interpolate(torch.arange(x.numel(), device=x.device).view(x.shape).float(), **arguments)
        expected = x.flatten()[indices.long()]
    assert_close(torch.autograd.grad(found, x, dy), torch.autograd.grad(expected, x, dy), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_higher_derivatives_and_forward_mode(mode):
    x = torch.randn(1, 2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: S.interpolate(x, (4, 5), mode=mode), x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: S.interpolate(x, (4, 5), mode=mode), x)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(("size", "output"), [(26, 22), (14, 46), (2, 82), (82, 2), (3, 2000), (1000, 3001)])
def test_coordinates_that_round_to_a_whole_number(mode, direction, size, output):
    problem = registry.parse_problem(f"resample {direction} fp32 x=1x2x{size} mode={mode} output={output}")
    for solver in registry.solvers_for(problem):
        device = KERNEL_DEVICE if KERNEL_DEVICE.is_gpu or solver.family == "direct" else CPU
        if not solver.why_not(problem, device):
            assert_right([Solution(problem, solver, solver.configs(problem, device)[0])], device)


def test_an_infinite_gradient_reaches_only_the_element_that_was_read(path):
    x = torch.zeros(1, 1, 5, device=KERNEL_DEVICE.torch_device, requires_grad=True)
    dy = torch.ones(1, 1, 12, device=x.device)
    dy[..., 5] = torch.inf
    assert torch.autograd.grad(S.interpolate(x, 12), x, dy)[0].flatten().tolist() == [3, 2, torch.inf, 2, 2]


def test_an_infinite_gradient_at_the_edge_reaches_the_elements_that_pytorchs_does(path):
    x = torch.zeros(1, 1, 6, 6, device=KERNEL_DEVICE.torch_device, requires_grad=True)
    dy = torch.ones(1, 1, 12, 12, device=x.device)
    dy[..., 0, 0] = dy[..., -1, -1] = torch.inf
    found, expected = (torch.autograd.grad(each.interpolate(x, 12, mode="bicubic"), x, dy)[0] for each in (S, F))
    assert torch.equal(found.isfinite(), expected.isfinite())


def test_nearest_keeps_the_sign_of_zero(path):
    x = torch.full((1, 2, 2, 2), -0.0, device=KERNEL_DEVICE.torch_device)
    assert S.interpolate(x, scale_factor=2).signbit().all()


@pytest.mark.parametrize(
    ("line", "family"),
    [
        ("fwd bf16 x=8x21x64x64 mode=linear output=512", "direct"),
        ("bwd bf16 x=8x21x64x64 mode=linear output=512 deterministic", "direct"),
        ("bwd fp32 x=8x64x32x32 mode=nearest output=64", "direct"),
        ("fwd fp16 x=17x256x512x512:cl mode=nearest output=1024", "direct"),
    ],
)
def test_the_preferred_solver_on_a_gpu(line, family):
    problem = registry.parse_problem(f"resample {line}")
    willing = [solver for solver in registry.solvers_for(problem) if not solver.why_not(problem, H100)]
    assert max(willing, key=lambda solver: solver.preference(problem, H100)).family == family


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"size": 2, "scale_factor": 2},
        {"size": (2, 2, 2)},
        {"size": 0},
        {"size": (2.5, 2)},
        {"scale_factor": 0.1},
        {"size": 2, "align_corners": False},
        {"size": 2, "recompute_scale_factor": True},
        {"size": 2, "mode": "linear"},
        {"size": 2, "antialias": True},
    ],
    ids=str,
)
def test_bad_arguments_raise_pytorchs_errors(arguments):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as expected:
        F.interpolate(torch.ones(1, 2, 3, 3), **arguments)
    with pytest.raises(expected.type):
        S.interpolate(torch.ones(1, 2, 3, 3), **arguments)


@pytest.mark.parametrize(
    "fields", ["", "output=2 scales=2", "scales=a", "scales=nan", "scales=0.1", "output=2 corners"]
)
def test_bad_lines_are_refused(fields):
    with pytest.raises(UsageError):
        registry.parse_problem(f"resample fwd fp32 x=1x2x3x3 mode=nearest {fields}")
