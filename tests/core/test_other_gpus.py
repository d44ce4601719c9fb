"""What runs by default on a GPU other than the one that the shipped records come from."""

from dataclasses import replace

import pytest
import torch
from support.helpers import DEVICE, H100, ROOT, listed_problems, random
from torch import nn
from torch.testing import assert_close

import solvent
from solvent.core import registry
from solvent.core.db import database, shipped
from solvent.core.dispatch import selection
from solvent.core.heuristics import record_trials
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options
from solvent.core.tuning import shortlist
from solvent.runtime import language

pytestmark = [
    pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE)),
    pytest.mark.usefixtures("shipped"),
]

DEFAULT = Options(switches=(("vendor", True),))
H200 = replace(H100, name="NVIDIA H200", bandwidth=4.8e12)
H20 = replace(H100, name="NVIDIA H20", num_sms=78, bandwidth=4e12)
A100 = replace(H100, name="NVIDIA A100", arch="sm_80", num_sms=108, shared_bytes=163 * 1024)
MI300 = replace(H100, name="AMD Instinct MI300X", arch="gfx942", num_sms=304, shared_bytes=64 * 1024)


def best(problem, device, settings=DEFAULT):
    return Ranker(problem, device, settings).ranking()[0]


@pytest.mark.parametrize("primitive", ["conv", "batch_norm", "fold"])
def test_an_h200_runs_what_the_h100_does_and_checks_it_again(primitive):
    for line in list(shipped.problems(H100, primitive))[::23]:
        ours, theirs = (best(registry.parse_problem(line), device) for device in (H200, H100))
        if theirs.source == "system-db":
            assert (ours.solution, ours.source, ours.is_verified) == (theirs.solution, "system-db", False)
            assert theirs.seconds * 3.35 / 4.8 <= ours.seconds < theirs.seconds


@pytest.mark.parametrize(
    ("layer", "on_h200", "on_h20"),
    [
        ("x=100x256x30x30:cl w=256x256x3x3:cl padding=1", (0.9, 1), (1.4, 1.9)),
        ("x=100x64x60x60:cl w=256x64x1x1", (0.7, 0.85), (0.8, 1.3)),
    ],
    ids=["bound by tensor cores", "bound by memory"],
)
def test_an_estimate_follows_the_sm_count_and_the_bandwidth(layer, on_h200, on_h20):
    problem = registry.parse_problem(f"conv fwd fp16 {layer}")
    for device, (least, most) in ((H200, on_h200), (H20, on_h20)):
        assert least < best(problem, device, Options()).estimate / best(problem, H100, Options()).estimate < most


@pytest.mark.parametrize("device", [A100, MI300], ids=lambda device: device.arch)
@pytest.mark.parametrize(
    "line",
    [
        "conv fwd fp16 x=8x64x28x28:cl w=256x64x1x1 bias=256 residual=8x256x28x28:cl activation=relu",
        "conv fwd fp16 x=8x24x16x16 w=24x1x3x3 padding=1 groups=24 bias=24 activation=relu",
        "conv wrw bf16 x=8x64x28x28:cl w=64x64x3x3:cl padding=1",
        "batch_norm fwd fp16 x=8x64x14x14 scale=fp32 bias=fp32 running=fp32 saved",
        "batch_norm fwd bf16 x=8x64x14x14:cl scale=fp32 bias=fp32 running=fp32 activation=relu saved",
        "batch_norm bwd fp16 x=8x64x28x28:cl y=8x64x28x28:cl scale=fp32 activation=relu saved",
        "norm fwd fp16 x=2x128x64x64:cl groups=32 weight=fp16 bias=fp16 activation=silu saved",
        "norm bwd fp16 x=2x128x64x64 groups=32 weight=fp16 bias=fp16 saved",
        "fold unfold bf16 x=8x3x64x64 kernel=4 stride=4 padding=1",
    ],
)
def test_on_an_untimed_architecture_a_plain_call_stays_with_the_vendor(line, device):
    problem = registry.parse_problem(line)
    assert best(problem, device).solution.solver.family == "vendor"
    vendor, *kernels = shortlist.shortlist(problem, device, DEFAULT)
    assert vendor.solver.family == "vendor"
    assert 1 <= len(kernels) <= 3
    assert all(solution.specializations(device) and solution.solver.keeps_zeros for solution in kernels)


def test_on_hopper_unchecked_statistics_come_after_the_composition():
    problem = registry.parse_problem("batch_norm fwd fp32 x=6x4x30x30 scale=fp32 bias=fp32 saved")
    without_kernels = Options(switches=(("batch_norm.direct", False), ("batch_norm.wave", False), ("vendor", True)))
    assert best(problem, H200, without_kernels).solution.solver.family == "passes"


def test_every_problem_has_a_solution_on_every_gpu():
    for problem in listed_problems(ROOT / "tests" / "data" / "compile.txt")[::5]:
        for device in (H20, A100, MI300):
            assert not best(problem, device).solution.solver.why_not(problem, device)


def test_only_an_untimed_architecture_is_measured_and_only_if_no_find_mode_is_set():
    assert [shortlist.is_due(device, DEFAULT) for device in (H100, H200, A100, MI300)] == [False, False, True, True]
    assert not shortlist.is_due(A100, DEFAULT._replace(find_mode="fast"))
    assert not shortlist.shortlist(registry.parse_problem("conv fwd fp16 x=8x8x8x8 w=8x8x3x3"), A100, Options())


@pytest.mark.parametrize("way", ["accelerate", pytest.param("backend", marks=pytest.mark.gpu)])
def test_a_model_times_its_problems_once(way, monkeypatch):
    """Without a GPU, the CPU's compositions stand in for kernels."""
    monkeypatch.setattr(database, "has_shipped_records", lambda _: False)
    monkeypatch.setattr(database, "_shipped_path", lambda *_: None)
    if not DEVICE.is_gpu:
        monkeypatch.setattr(shortlist, "is_due", lambda *_: True)
        monkeypatch.setattr(shortlist, "shortlist", lambda *given: shortlist.candidates(*given)[:2])
    searches, find = [], record_trials.find
    monkeypatch.setattr(record_trials, "find", lambda *given: searches.append(given[0]) or find(*given))
    x, counts = random(4, 16, 12, 12, dtype=torch.float32, grad=True), []
    for _ in range(2):
        torch.compiler.reset()
        selection.forget()
        theirs = nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU()).to(x)
        expected, state = theirs(x), torch.get_rng_state()
        ours = solvent.accelerate(theirs) if way == "accelerate" else torch.compile(theirs, backend="solvent")
        with solvent.options(vendor=True, solvers={"pool.vendor": False}):  # which makes the CPU capture too
            y = ours(x)
        y.sum().backward()
        assert_close(y, expected, rtol=5e-3, atol=5e-3)
        assert torch.equal(state, torch.get_rng_state())
        counts.append(len(searches))
    directions = {solutions[0].problem.direction for solutions in searches if solutions[0].problem.primitive == "conv"}
    assert (directions, counts[1]) == ({"fwd", "bwd", "wrw"}, counts[0])
    assert all(database.user_record(DEVICE.identity, str(solutions[0].problem)).best for solutions in searches)
