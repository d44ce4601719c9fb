"""Find and selection, with planted faults."""

import gc
import logging
import os
import threading
import time
from dataclasses import replace

import pytest
import torch
from support.helpers import DEVICE, PROBLEM, Planted, assert_conv2d_is_right, past_the_end, solver, tensors

import solvent
from solvent.core import registry
from solvent.core.dispatch import selection
from solvent.core.heuristics import record_trials
from solvent.core.heuristics.candidates import candidates, why_excluded
from solvent.core.measure import verification
from solvent.core.measure.find import MEASURING, Outcome, Trial, find, run_trials
from solvent.core.options import CURRENT, Options
from solvent.core.registry import parse_problem
from solvent.errors import NotApplicableError, UsageError
from solvent.runtime.collector import COLLECTOR_PAUSED


def forgets_to_zero(run, inputs, outputs, workspace, calls):
    before = outputs[0].clone()
    run(inputs, outputs, workspace)
    outputs[0].add_(before)


def after(damage):
    def fault(run, inputs, outputs, workspace, calls):
        run(inputs, outputs, workspace)
        damage(inputs, outputs[0], workspace, calls)

    return fault


def raises(error):
    def fault(*_):
        raise error

    return fault


FAULTS = {
    "forgets to zero its output": (forgets_to_zero, "NaN"),
    "writes past the end": (after(lambda i, y, w, n: past_the_end(y).zero_()), "outside an output"),
    "copies an unmasked tail": (after(lambda i, y, w, n: past_the_end(y).copy_(past_the_end(i[0]))), "outside an"),
    "adds past the end": (after(lambda i, y, w, n: past_the_end(y).add_(1)), "outside an output"),
    "writes past its workspace": (after(lambda i, y, w, n: past_the_end(w).zero_()), "outside its workspace"),
    "reads past its input": (after(lambda i, y, w, n: y.add_(past_the_end(i[0]) * 0)), "NaN"),
    "changes an input": (after(lambda i, y, w, n: i[1][0, 0, 0, 0].add_(1)), "changed an input"),
    "one wrong element": (after(lambda i, y, w, n: y[1, 2, 3, 0].add_(2**-10)), "1 of 128 elements are wrong"),
    "wrong on its second run": (after(lambda i, y, w, n: y[0, 0, 0, 0].add_(n == 2)), "second run"),
    "exact on integers only": (after(lambda i, y, w, n: y.copy_(y.half())), "random data"),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught_and_never_chosen(plant, fault, reason, caplog):
    planted = plant(Planted(fault))
    solutions = candidates(PROBLEM, DEVICE, Options())
    assert solutions[0].solver is planted
    *honest, last = find(solutions, DEVICE, thorough=True)
    assert (last.solution.solver, last.outcome, last.seconds) == (planted, Outcome.WRONG, None)
    assert reason in last.reason
    assert {trial.outcome for trial in honest} == {Outcome.VERIFIED}
    assert reason in caplog.text

    with solvent.options(find_mode="normal"):
        assert_conv2d_is_right()
    calls = planted.calls
    assert_conv2d_is_right()  # the heuristic prefers it, but now knows better
    assert planted.calls == calls


def test_find_replaces_a_wrong_solver_that_an_earlier_call_cached(plant):
    plant(Planted(FAULTS["one wrong element"][0]))
    with pytest.raises(AssertionError):
        assert_conv2d_is_right()
    with solvent.options(find_mode="hybrid"):
        assert_conv2d_is_right()
    assert_conv2d_is_right()


def test_split_sums_kept_in_16_bits_are_caught():
    def in_bf16(run, inputs, outputs, workspace, calls):
        total = torch.zeros_like(outputs[0])
        for image in range(len(inputs[0])):
            one = torch.zeros_like(inputs[1])
            one[image] = inputs[1][image]
            run([inputs[0], one], outputs, workspace)
            total += outputs[0]
        outputs[0].copy_(total)

    problem = parse_problem("conv wrw bf16 x=4x16x16x16 w=16x16x1x1")
    (trial,) = find([Planted(in_bf16, "wrw").solution(problem)], DEVICE)
    assert trial.outcome is Outcome.WRONG


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_a_sampled_check_sees_the_last_element(direction):
    problem = parse_problem(f"conv {direction} fp32 x=8x64x96x96 w=64x64x3x3")
    spoil = after(lambda inputs, out, workspace, calls: out[-1, -1, -1, -1].add_(1))
    trials = find([Planted(spoil, direction).solution(problem), Planted(None, direction).solution(problem)], DEVICE)
    assert [trial.outcome for trial in trials] == [Outcome.VERIFIED, Outcome.WRONG]


@pytest.mark.parametrize("stage", ["plan", "run"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), SyntaxError("does not compile")])
def test_find_survives_a_solver_that_fails(plant, monkeypatch, stage, error):
    planted = plant(Planted(raises(error)))
    if stage == "plan":
        monkeypatch.setattr(planted, "plan", raises(error))
        assert_conv2d_is_right()  # so does the heuristic
    trials = find(candidates(PROBLEM, DEVICE, Options()), DEVICE)
    assert trials[0].outcome is Outcome.VERIFIED
    assert trials[-1].outcome is (Outcome.FAILED if isinstance(error, SyntaxError) else Outcome.OUT_OF_MEMORY)
    assert str(error) in trials[-1].reason
    with solvent.options(find_mode="normal"):
        assert_conv2d_is_right()


@pytest.mark.parametrize("step", ["_filled", "_compare"])
def test_a_call_runs_even_if_find_itself_has_no_memory(monkeypatch, caplog, step):
    monkeypatch.setattr(verification, step, raises(torch.OutOfMemoryError("out of memory")))
    with solvent.options(find_mode="normal"):
        assert_conv2d_is_right()
    assert "out of memory" in caplog.text


@pytest.mark.parametrize("everything_fails", [False, True])
def test_running_out_of_memory_does_not_make_find_run_on_every_step(plant, monkeypatch, everything_fails):
    full = raises(torch.OutOfMemoryError("out of memory"))
    if everything_fails:
        monkeypatch.setattr(verification, "_compare", full)
    else:
        plant(Planted(full))
    searches = []
    monkeypatch.setattr(record_trials, "find", lambda *arguments: searches.append(1) or find(*arguments))
    x, *weights = (torch.ones(k, 3, 3, device=DEVICE.torch_device) for k in (1, 2, 4))
    with solvent.options(find_mode="normal"):
        for w in weights * 3:
            assert (solvent.functional.conv1d(x, w) == 9).all()
    assert len(searches) == 2


def test_a_dropped_candidate_is_checked_before_it_replaces_the_winner(plant):
    planted = plant(Planted(after(lambda i, y, w, n: (time.sleep(0.2), y.copy_(y.half())))))
    planted.preference = lambda *_: 0.0
    selection.select(PROBLEM, DEVICE, Options("normal"))
    assert planted.calls == 2
    with pytest.raises(NotApplicableError, match="random data"):
        selection.select(PROBLEM, DEVICE, Options("normal", None, (("conv", False), ("conv.planted", True))))


def test_integer_data_stays_telling_with_an_expanded_gradient():
    problem = parse_problem("conv wrw fp32 x=16x4x34x34 w=4x4x3x3 y=16x4x32x32:0x0x0x0")
    (trial,) = find([Planted(after(lambda i, y, w, n: y.zero_()), "wrw").solution(problem)], DEVICE)
    assert "first run on integers" in trial.reason


def test_the_trial_loop_passes_on_the_best_time_and_stops_at_its_deadline():
    to_beat, heard = [], []

    class Scripted:
        """Each solution is its own time."""

        def trial(self, solution, best_seconds, repeats):
            to_beat.append(best_seconds)
            return Trial(solution, Outcome.VERIFIED, seconds=solution)

    trials = run_trials(Scripted(), [5, 2, 3], heard.append, best_seconds=4)
    assert to_beat == [4, 4, 2]
    assert ([trial.seconds for trial in heard], [trial.seconds for trial in trials]) == ([5, 2, 3], [2, 3, 5])
    assert [trial.seconds for trial in run_trials(Scripted(), [5, 2], deadline=0)] == [5]


def test_a_hopeless_candidate_is_dropped_early_unless_find_is_thorough():
    slow = Planted(after(lambda *_: time.sleep(0.2)))
    solutions = [Planted(None).solution(PROBLEM), slow.solution(PROBLEM)]
    assert (find(solutions, DEVICE)[-1].outcome, slow.calls) == (Outcome.DROPPED, 2)
    assert find(solutions, DEVICE, thorough=True, repeats=1)[-1].outcome is Outcome.VERIFIED


@pytest.mark.parametrize(("mode", "searches"), [("fast", 0), ("hybrid", 1), ("normal", 1)])
def test_only_the_searching_modes_search_and_only_once(monkeypatch, mode, searches):
    found = []
    monkeypatch.setattr(record_trials, "find", lambda *arguments: found.append(1) or find(*arguments))
    monkeypatch.setenv("SOLVENT_FIND_MODE", mode)
    for _ in range(2):
        assert_conv2d_is_right()
        selection.CALLS.clear()
    assert len(found) == searches


def test_find_leaves_the_callers_tensors_and_random_state_alone():
    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE.is_gpu else [])]

    x, w = tensors()
    before = [x.clone(), w.clone(), *states()]
    with solvent.options(find_mode="normal", vendor=True), torch.inference_mode():
        solvent.functional.conv2d(x, w)
    assert all(map(torch.equal, before, [x, w, *states()]))


def test_the_workspace_limit_is_respected():
    problem = parse_problem("conv fwd fp64 x=16x32x64x64 w=32x32x3x3")
    sizes = sorted(s.plan(DEVICE).workspace_bytes for s in candidates(problem, DEVICE, Options()))
    assert sizes[0] < sizes[-1]
    limited = Options("normal", workspace_limit=sizes[0])
    assert selection.select(problem, DEVICE, limited).invoker.workspace_bytes == sizes[0]
    with pytest.raises(NotApplicableError, match=r"conv\.gemm\.fwd: needs more workspace than the limit of 64 bytes"):
        selection.select(problem, DEVICE, Options(workspace_limit=64))


def test_a_solver_that_is_not_deterministic_steps_aside():
    planted = Planted(None)
    planted.deterministic = False
    assert planted.why_not(PROBLEM, DEVICE) is None
    assert planted.why_not(replace(PROBLEM, deterministic=True), DEVICE) == "is not deterministic"


def test_data_and_weight_solvers_refuse_each_others_problems():
    data, weights = (replace(PROBLEM, direction=direction) for direction in ("bwd", "wrw"))
    for own, other in ((data, weights), (weights, data)):
        for each in registry.solvers_for(own):
            with pytest.raises(NotApplicableError, match=f"solves {own.direction} problems"):
                each.build(other, DEVICE)
        invoker = solver(f"conv.gemm.{own.direction}").build(own, DEVICE)
        with pytest.raises(UsageError, match="this invoker runs"):
            invoker(*(torch.ones(spec.shape, device=DEVICE.torch_device) for spec in other.inputs))


def test_without_find_the_vendor_gets_what_nothing_has_measured(caplog):
    with solvent.options(vendor=True), caplog.at_level(logging.INFO, "solvent"):
        solvent.functional.conv2d(*tensors())
    assert "conv.vendor.fwd (default) by heuristic" in caplog.text


@pytest.mark.parametrize(
    ("variables", "switches", "name", "is_on"),
    [
        ({"CONV_GEMM": "0"}, {}, "gemm.fwd", False),
        ({"CONV_GEMM": "off", "CONV_GEMM_FWD": "Yes"}, {}, "gemm.fwd", True),
        ({"CONV": "0", "CONV_GEMM": "1"}, {}, "gemm.fwd", True),
        ({"CONV_GEMM": "0"}, {"conv.gemm": True}, "gemm.fwd", True),
        ({"CONV_GEMM_FWD": "0"}, {"conv.gemm": True}, "gemm.fwd", False),
        ({"VENDOR": "0", "CONV": "1"}, {}, "vendor.fwd", False),
        ({"VENDOR": "0", "CONV_VENDOR_FWD": "1"}, {}, "vendor.fwd", True),
    ],
)
def test_the_most_specific_switch_wins(monkeypatch, variables, switches, name, is_on):
    for variable, value in variables.items():
        monkeypatch.setenv(f"SOLVENT_{variable}", value)
    with solvent.options(solvers=switches):
        reason = why_excluded(solver(f"conv.{name}"), PROBLEM, DEVICE, CURRENT.get())
    assert reason is None if is_on else "switched off by SOLVENT_" in reason


def test_options_nest_and_are_restored():
    with solvent.options(find_mode="normal", vendor=False):
        with solvent.options(vendor=True, workspace_limit=0):
            assert CURRENT.get() == Options("normal", 0, (("vendor", True),))
        assert CURRENT.get() == Options("normal", None, (("vendor", False),))
    assert CURRENT.get() == Options()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"find_mode": "quick"}, "find_mode must be one of"),
        ({"workspace_limit": -1}, "workspace_limit"),
        ({"vendor": "no"}, "vendor must be True or False"),
        ({"solvers": {"conv.gem": False}}, "the nearest is 'conv.gemm'"),
    ],
)
def test_a_bad_option_is_named(setting, message):
    with pytest.raises(ValueError, match=message), solvent.options(**setting):
        pass


def test_a_child_forked_beside_a_search_finds_locks_open_and_settings_restored():
    def search():
        with MEASURING, COLLECTOR_PAUSED:
            inside.set()
            forked.wait()

    inside, forked, collects = threading.Event(), threading.Event(), gc.isenabled()
    (thread := threading.Thread(target=search)).start()
    inside.wait()
    child = os.fork() or os._exit(not (MEASURING.acquire(blocking=False) and gc.isenabled() == collects))
    forked.set()
    thread.join()
    assert not os.waitpid(child, 0)[1]
