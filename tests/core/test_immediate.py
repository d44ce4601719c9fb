"""Choosing without a search: listed and saved solutions, first-use checks, and running out of memory."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.helpers import (
    DEVICE,
    KERNEL_DEVICE,
    PROBLEM,
    ROOT,
    Planted,
    Sized,
    assert_conv2d_is_right,
    chosen,
    run_python,
    solver,
    store,
    tensors,
)

import solvent
from solvent.core.db import kernel_checks
from solvent.core.dispatch import selection
from solvent.core.heuristics import record_trials
from solvent.core.heuristics.ranking import Ranker
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure import verification
from solvent.core.measure.find import Outcome, Trial
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.runtime import device

needs_kernels = pytest.mark.skipif(bool(KERNEL_DEVICE.why_no_kernels()), reason="needs Triton")


def test_solutions_are_listed_with_their_source_and_nothing_runs(plant, command):
    sized = plant(Sized([1, 2, 3]))
    store(sized, {"size=2": 7, "size=3": Outcome.WRONG})
    first, second, *rest = solvent.solutions(str(PROBLEM))
    assert (first.config, first.time_us, first.source) == ("size=2", 7, "user-db")
    assert (second.config, second.time_us, second.source) == ("size=1", None, "heuristic")
    assert first.workspace_bytes > second.workspace_bytes
    assert sized.id not in [solution.solver for solution in rest]
    assert [result["config"] for result in command("solutions --json", PROBLEM)[:2]] == ["size=2", "size=1"]
    assert "7.0 us" in command("solutions", PROBLEM)
    assert sized.calls == 0
    with pytest.raises(solvent.SolventError, match="recorded as wrong"):
        solvent.Solution(str(PROBLEM), sized.id, "size=3")


def test_a_saved_solution_runs_in_another_process(tmp_path):
    solution = solvent.Solution("conv -n 2 -H 6 -W 6 -k 4 -F 1", "conv.gemm.fwd").compile()
    assert torch.equal(solution(*tensors()).double(), F.conv2d(*(t.double() for t in tensors())))
    solution.save(tmp_path / "saved")
    script = (
        f"import solvent, torch; s = solvent.Solution.load({str(tmp_path / 'saved')!r}); print(s);"
        f"print(s(*(torch.ones(n, 3, h, h, device='{DEVICE.torch_device}') for n, h in ((2, 6), (4, 3)))).max().item())"
    )
    assert run_python("-c", script).stdout == f"{solution}\n27.0\n"


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda path: solvent.Solution(str(PROBLEM), "conv.gem.fwd"), "the nearest solver is conv.gemm.fwd"),
        (lambda path: solvent.Solution(str(PROBLEM), "conv.gemm.bwd"), "solves bwd problems"),
        (lambda path: solvent.Solution(str(PROBLEM), "conv.vendor.fwd"), "switched off by SOLVENT_VENDOR=0"),
        (lambda path: solvent.solutions("conv -n 2"), "names 3"),
        (lambda path: solvent.solutions(str(PROBLEM), device="tpu"), "device must be"),
        (lambda path: solvent.solutions(str(PROBLEM))[0](*reversed(tensors())), "this invoker runs"),
        (lambda path: solvent.Solution.load(path), "cannot read"),
        (lambda path: (path.write_text('{"format": 2}'), solvent.Solution.load(path)), "format 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, act, message):
    with pytest.raises(solvent.SolventError, match=message):
        act(tmp_path / "saved")


@pytest.fixture
def checks(monkeypatch):
    """The problem of each check."""
    seen, real = [], verification.Checker.check
    monkeypatch.setattr(
        verification.Checker,
        "check",
        lambda self, invoker, *rest: seen.append(invoker.problem) or real(self, invoker, *rest),
    )
    return seen


def select(line="conv fwd fp16 x=2x8x6x6:cl w=8x8x3x3:cl", **switches):
    return selection.select(parse_problem(line), KERNEL_DEVICE, Options(switches=tuple(switches.items())))


@needs_kernels
def test_a_kernel_is_checked_once_for_each_compiler(checks, monkeypatch):
    select()
    selection.forget()
    select("conv fwd fp16 x=3x8x7x9:cl w=8x8x3x3:cl")
    assert len(checks) == 1
    monkeypatch.setattr(device.Device, "compiler", "another")
    select()
    assert len(checks) == 2


@needs_kernels
def test_a_large_problem_is_checked_on_a_smaller_batch(checks, monkeypatch):
    monkeypatch.setattr(kernel_checks, "_CHEAP_BYTES", 0)
    select("conv fwd fp16 x=20x8x6x6:cl w=8x8x3x3:cl")
    assert [problem.x.shape[0] for problem in checks] == [2]


@needs_kernels
def test_a_kernel_that_fails_its_first_use_is_replaced_for_every_size(checks, monkeypatch, caplog):
    first = select().chosen.solution
    kernel_checks.clear()
    honest = first.solver.plan

    def plan(problem, where, config):
        plan = honest(problem, where, config)
        return replace(plan, run=lambda inputs, outputs, workspace: None) if config == first.config else plan

    monkeypatch.setattr(first.solver, "plan", plan)
    assert select().chosen.solution != first
    assert "NaN" in caplog.text
    selection.forget()
    checks.clear()
    other = select("conv fwd fp16 x=3x8x7x9:cl w=8x8x3x3:cl").chosen.solution
    assert ((other.solver, other.config) != (first.solver, first.config), checks) == (True, [])


@needs_kernels
@pytest.mark.parametrize("vendor", [False, True])
def test_nothing_is_checked_during_capture(checks, monkeypatch, vendor):
    line = "conv fwd fp32 x=2x8x6x6:cl w=8x8x3x3:cl"
    monkeypatch.setattr(solver("conv.vendor.fwd"), "preference", lambda *_: 0)
    with monkeypatch.context() as capture:
        capture.setattr(device.Device, "is_capturing", lambda _: True)
        choice = select(line, vendor=vendor)
    assert (choice.chosen.solution.solver.family, choice.cacheable, checks) == (
        "vendor" if vendor else "igemm",
        False,
        [],
    )
    assert select(line, vendor=vendor).cacheable
    assert len(checks) == 1


@needs_kernels
def test_a_fault_on_one_size_bars_the_kernel_where_it_had_passed(command):
    first = select().chosen.solution
    remember([Trial(first, Outcome.VERIFIED, 0, 1e-6)], KERNEL_DEVICE, as_search=True)
    other = replace(first, problem=parse_problem("conv fwd fp16 x=3x8x7x9:cl w=8x8x3x3:cl"))
    remember([Trial(other, Outcome.WRONG)], KERNEL_DEVICE)
    command("db clear --match something-else")
    assert select().chosen.solution != first
    assert first not in [
        ranked.solution for ranked in Ranker(first.problem, KERNEL_DEVICE, Options()).without_rejected()
    ]
    command("db clear --match x=3x8")
    assert select().chosen.solution == first


@needs_kernels
def test_a_kernel_that_there_is_no_memory_to_check_does_not_run(monkeypatch):
    def full(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(verification, "_compare", full)
    assert select().chosen.solution.solver.family == "gemm"


def short_of_memory_above(size):
    def fault(run, inputs, outputs, workspace, calls):
        if len(workspace) > size():
            raise torch.OutOfMemoryError("out of memory")
        run(inputs, outputs, workspace)

    return fault


def test_running_out_of_memory_retries_with_a_leaner_solution_and_keeps_it(plant, caplog):
    sized = plant(Sized([3, 4, 2, 1]))
    sized.fault = short_of_memory_above(lambda: solvent.Solution(str(PROBLEM), sized.id, "size=1").workspace_bytes)
    assert_conv2d_is_right()
    assert sized.calls == 3  # size 4 is no leaner
    assert_conv2d_is_right()
    assert sized.calls == 4
    assert "ran out of memory" in caplog.text


def test_when_nothing_fits_the_error_is_raised_and_holds_no_tensor(plant):
    sized = plant(Sized([2, 1]))
    sized.fault = short_of_memory_above(lambda: 0)
    x, w = tensors()
    alive = weakref.ref(x)
    gc.disable()
    try:
        with solvent.options(solvers={"conv": False, sized.id: True}):
            try:
                solvent.functional.conv2d(x, w)
            except torch.OutOfMemoryError:
                del x
            assert alive() is None
            sized.fault = short_of_memory_above(lambda: 2**40)
            assert chosen()[1] == "size=2"
    finally:
        gc.enable()


def test_threads_share_one_search(plant):
    planted = plant(Planted(lambda run, *arguments: run(*arguments[:3])))
    searches, real = [], record_trials.find

    def call(number):
        x, w = (
            torch.full(shape, 1.0 + number, device=DEVICE.torch_device) for shape in ((2, 3, 6), (4, 3, 1 + number % 2))
        )
        with solvent.options(find_mode="hybrid"):
            return all((solvent.functional.conv1d(x, w) == w[0].numel() * (1 + number) ** 2).all() for _ in range(20))

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(8) as pool:
        patch.setattr(record_trials, "find", lambda *arguments: searches.append(1) or real(*arguments))
        assert all(pool.map(call, range(8)))
    assert (len(searches), planted.calls > 0) == (2, True)


def test_a_solution_warns_once_of_the_same_bad_numbers(caplog):
    with solvent.options(check_numerics="warn"):
        best, *_ = solvent.solutions("conv fwd fp32 x=1x2x4x4 w=2x2x1x1", device="cpu")
        for _ in range(3):
            best(torch.full((1, 2, 4, 4), torch.nan), torch.ones(2, 2, 1, 1))
    assert sum("NaN" in message for message in caplog.messages) == 1


def test_a_solution_that_has_run_can_be_pickled_and_keeps_its_settings():
    with solvent.options(check_numerics="raise"):
        solution = solvent.Solution(str(PROBLEM), "conv.gemm.fwd", device="cpu")
    y = solution(x := torch.randn(2, 3, 6, 6), w := torch.randn(4, 3, 3, 3))
    loaded = pickle.loads(pickle.dumps(solution))
    assert torch.equal(loaded(x, w), y)
    assert loaded._settings == solution._settings


def test_solutions_and_functions_pickled_by_the_first_release_load():
    accelerate, restore, *solutions = pickle.loads((ROOT / "tests" / "data" / "solutions-0.1.pickle").read_bytes())
    assert (accelerate, restore) == (solvent.accelerate, solvent.restore)
    gemm, matmul, chain = solutions
    assert (gemm.solver, gemm.config, chain.compile().problem.split()[0]) == ("conv.gemm.fwd", "kib=8192", "chain")
    for solution, size in ((gemm, 3), (matmul, 1)):
        x, w = torch.randn(2, 4, 8, 8), torch.randn(6, 4, size, size)
        torch.testing.assert_close(solution(x, w), F.conv2d(x, w))
