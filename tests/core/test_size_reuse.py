"""A new size of a layer takes the choice made for a close one, unless anything speaks against that."""

import statistics

import pytest
import torch
from support.helpers import DEVICE, H100, Sized, solver, store

import solvent
from solvent.core import registry
from solvent.core.db import database, kernel_checks
from solvent.core.db.records import Entry, Record
from solvent.core.dispatch.selection import select
from solvent.core.heuristics import heuristic, neighbours, size_reuse
from solvent.core.heuristics.candidates import Rules
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import CURRENT, resolved
from solvent.core.registry import parse_problem
from solvent.runtime import language


def problem(height, more=""):
    return parse_problem(f"conv fwd fp32 x=3x3x{height}x8 w=4x3x3x3{more}")


def choose(height, more=""):
    """The config, and whether it took no ranking."""
    ranked = select(problem(height, more), DEVICE, CURRENT.get()).chosen
    return str(ranked.solution.config), ranked.is_reused


@pytest.fixture
def sized(plant):
    sized = plant(Sized([1, 2, 3]))
    store(sized, {"size=1": 90, "size=2": 40, "size=3": 60})
    assert choose(10) == ("size=2", False)
    return sized


def test_a_close_size_is_not_ranked_and_is_right(sized, monkeypatch):
    monkeypatch.delattr(Ranker, "ranking")
    x, w = (torch.randint(-3, 4, spec.shape).float().to(DEVICE.torch_device) for spec in problem(11).inputs)
    choice = select(problem(11), DEVICE, CURRENT.get())
    assert (choice.chosen.solution.solver, choice.chosen.source) == (sized, "heuristic")
    assert torch.equal(choice.run((x, w))[0].double(), torch.nn.functional.conv2d(x.double(), w.double()))


def test_a_far_size_another_layer_and_one_that_must_repeat_are_ranked(sized):
    assert [choose(30), choose(11, " padding=1"), choose(11, " deterministic")] == [
        ("size=2", False),
        ("size=2", False),
        ("size=1", False),
    ]
    assert choose(31) == ("size=2", True)


def test_a_record_from_another_process_comes_first(sized, monkeypatch):
    solution = registry.solution(problem(11), DEVICE, sized.id, "size=3")
    entry = Entry.of(Trial(solution, Outcome.VERIFIED, 0, 1e-6), DEVICE)
    monkeypatch.setattr(database, "_note_change", lambda: None)
    database.add(Record(DEVICE.identity, str(problem(11)), (entry,)))
    assert [choose(11), choose(12)] == [("size=3", False), ("size=2", True)]


def test_a_new_measurement_or_a_fault_nearby_is_heeded(sized):
    store(sized, {"size=1": 20, "size=2": 400, "size=3": 60}, problem(12))
    assert [choose(11), choose(13)] == [("size=1", False), ("size=1", True)]
    remember([Trial(select(problem(13), DEVICE, CURRENT.get()).chosen.solution, Outcome.WRONG)], DEVICE)
    assert not choose(11)[1]


def test_settings_are_heeded(sized, monkeypatch):
    with solvent.options(solvers={sized.id: False}):
        assert not choose(11)[0].startswith("size")
    with solvent.options(find_mode="hybrid"):
        assert select(problem(12), DEVICE, CURRENT.get()).chosen.source == "find"
    choose(10)
    monkeypatch.setenv("SOLVENT_CONV_PLANTED", "0")
    assert not choose(11)[0].startswith("size")


def test_a_workaround_for_one_size_is_heeded(sized, monkeypatch, tmp_path):
    rule = f'name = "n"\nreason = "r"\nsolvers = ["{sized.id}:size=2"]\nproblems = ["* x=3x3x11x8 *"]'
    (tmp_path / "settings.toml").write_text(f"[[workaround]]\n{rule}")
    monkeypatch.setenv("SOLVENT_SETTINGS", str(tmp_path / "settings.toml"))
    assert [choose(10), choose(12), choose(11)] == [("size=2", False), ("size=2", True), ("size=3", False)]


def test_the_workspace_limit_is_heeded(sized):
    with solvent.options(workspace_limit=solvent.Solution(str(problem(11)), sized.id, "size=1").workspace_bytes):
        assert [choose(10), choose(9), choose(11)] == [("size=2", False), ("size=2", True), ("size=1", False)]


@pytest.mark.parametrize("fault", ["not offered", "unbuildable"])
def test_a_solution_that_cannot_run_the_size_is_passed_over(sized, monkeypatch, fault):
    if fault == "not offered":
        sized.sizes = [1, 3]
    else:
        plan = sized.plan
        monkeypatch.setattr(sized, "plan", lambda p, d, config: 1 / 0 if config.size == 2 else plan(p, d, config))
    assert choose(11) == ("size=3", False)


def test_a_reused_choice_falls_back_when_memory_runs_out(sized):
    choice = select(problem(11), DEVICE, CURRENT.get())
    assert choice.chosen.is_reused
    needed = choice.invoker.workspace_bytes

    def short_of_memory(run, inputs, outputs, workspace, calls):
        if len(workspace) >= needed:
            raise torch.OutOfMemoryError("out of memory")
        run(inputs, outputs, workspace)

    sized.fault = short_of_memory
    (y,) = choice.run([torch.ones(spec.shape, device=DEVICE.torch_device) for spec in problem(11).inputs])
    assert (y.unique().tolist(), choice.invoker.workspace_bytes < needed) == ([27], True)


def test_a_demoted_vendor_is_not_reused(monkeypatch):
    vendor = solver("conv.vendor.fwd")
    store(vendor, {None: 10})
    with solvent.options(vendor=True):
        assert [choose(10), choose(11)] == [("default", False), ("default", True)]
        monkeypatch.setattr(vendor, "preference", lambda *_: 0.0)
        assert select(problem(12), DEVICE, CURRENT.get()).chosen.solution.solver != vendor


@pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))
@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_reused_choices_are_estimated_nearly_as_fast_and_need_no_new_kernel(monkeypatch, layout):
    monkeypatch.setattr(kernel_checks, "has_passed", lambda *_: True)
    settings, ratios, kernels = resolved(CURRENT.get()), [], set()
    for step in range(40):
        image = f"{20 + step * 7 % 61}x{20 + step * 23 % 59}"
        each = parse_problem(f"conv fwd bf16 x=8x128x{image}{layout} w=128x128x3x3{layout} padding=1")
        fresh = Ranker(each, H100, settings).ranking()[0]
        if heir := size_reuse.reused_choice(each, H100, settings, Rules(each, H100, settings)):
            assert kernels.issuperset(heir.solution.specializations(H100))
            seconds = heuristic._estimates([heir.solution], neighbours.nearest(each, H100), H100)
            ratios.append(seconds[heir.solution] / fresh.estimate)
        else:
            heuristic.note_use(fresh.solution, H100)
            size_reuse.note(fresh, H100, settings)
            kernels.update(fresh.solution.specializations(H100))
    assert len(ratios) >= 25
    assert statistics.geometric_mean(ratios) < 1.05
