"""Choosing for a problem that has no record, from the measured problems near it."""

import gzip
import statistics
from dataclasses import replace

import pytest
import torch
from support.helpers import DEVICE, H100, OP_PRIMITIVES, PROBLEM, ROOT, Sized, listed_problems, solver, store

import solvent
from solvent.core import registry
from solvent.core.db import database
from solvent.core.heuristics import heuristic, neighbours
from solvent.core.heuristics.candidates import why_excluded
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.find import Outcome
from solvent.core.options import CURRENT, Options
from solvent.core.registry import parse_problem
from solvent.core.tuning import tune
from solvent.runtime import language

NEAR = "conv fwd fp32 x=3x3x7x7 w=4x3x3x3"
needs_triton = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))


@pytest.fixture
def sized(plant):
    sized = plant(Sized([1, 2, 3, 4]))
    store(sized, {"size=1": 90, "size=2": 40, "size=3": 60, "size=4": Outcome.WRONG})
    return sized


def first(line=NEAR):
    best = solvent.solutions(line)[0]
    return best.config, best.source, best.time_us


def test_a_measured_problem_guides_those_near_it(sized):
    listed = [solution for solution in solvent.solutions(NEAR) if solution.solver == sized.id]
    assert [(s.config, s.source) for s in listed] == [(f"size={size}", "heuristic") for size in (2, 3, 1, 4)]
    assert 35 < listed[0].time_us < 50


@pytest.mark.parametrize(
    "line",
    [
        "conv fwd fp32 x=64x512x56x56 w=512x512x3x3",
        "conv fwd fp64 x=3x3x7x7 w=4x3x3x3",
        "conv fwd fp32 x=3x3x7x7:cl w=4x3x3x3",
        f"{NEAR} deterministic",
    ],
)
def test_it_says_nothing_of_a_far_problem_another_kind_or_one_that_must_repeat(sized, line):
    assert first(line) == ("size=1", "heuristic", None)


def test_the_nearest_counts_most(sized):
    store(sized, {"size=1": 40, "size=2": 90, "size=3": 60}, parse_problem("conv fwd fp32 x=32x3x7x7 w=4x3x3x3"))
    assert [first(f"conv fwd fp32 x={batch}x3x7x7 w=4x3x3x3")[0] for batch in (2, 30)] == ["size=2", "size=1"]


def test_limits_apply_to_a_guess(sized):
    with solvent.options(workspace_limit=solvent.Solution(NEAR, sized.id, "size=1").workspace_bytes):
        assert first()[0] == "size=1"


def test_an_estimate_does_not_stand_for_a_search(sized):
    with solvent.options(find_mode="hybrid"):
        solvent.functional.conv2d(*(torch.ones(n, 3, h, h, device=DEVICE.torch_device) for n, h in ((3, 7), (4, 3))))
    assert len(list(database.user_records())) == 2


@pytest.mark.parametrize(("microseconds", "family"), [(None, "vendor"), (90, "vendor"), (110, "vendor"), (200, "gemm")])
def test_the_vendor_keeps_a_problem_unless_it_lost_clearly_nearby(microseconds, family):
    store(solver("conv.gemm.fwd"), {None: 100})
    if microseconds:
        store(solver("conv.vendor.fwd"), {None: microseconds})
    with solvent.options(vendor=True):
        assert solvent.solutions(NEAR)[0].solver.split(".")[1] == family


def test_imported_records_guide_too_and_a_damaged_index_costs_only_that(sized, command, cache, tmp_path):
    packed = tmp_path / "records.gz"
    command("db export", packed)
    assert gzip.decompress(packed.read_bytes()).decode() == command("db export -")
    command("db clear")
    assert (first()[0], list(cache.glob("recent/*"))) == ("size=1", [])
    command("db import", packed)
    assert first()[0] == "size=2"
    (index,) = cache.glob("recent/*")
    index.write_bytes(b"conv fwd \xff\x00\n")
    assert (first()[0], first(str(PROBLEM))[0]) == ("size=1", "size=2")
    packed.write_bytes(packed.read_bytes()[:-20])
    assert "cannot read" in command("db import", packed, status=2)


def test_on_the_cpu_an_estimate_grows_with_the_work():
    if DEVICE.is_gpu:
        pytest.skip("needs the CPU as the device")
    store(solver("conv.gemm.fwd"), {None: 500}, parse_problem("conv fwd fp32 x=2x32x28x28 w=32x32x3x3"))
    assert 4000 < first("conv fwd fp32 x=32x32x28x28 w=32x32x3x3")[2] < 9000


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_a_record_of_the_users_adds_to_a_shipped_neighbour():
    record = next(record for record in shipped_records() if " w=" in record.problem)
    problem = parse_problem(record.problem).halved()
    before = neighbours.nearest(problem, H100)
    partial = replace(record, entries=record.entries[:1])
    database.add(partial)
    neighbours.introduce(partial)
    assert neighbours.nearest(problem, H100) == before


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_a_demoted_vendor_is_not_the_next_best():
    problem = parse_problem("conv fwd fp16 x=8192x64x56x56:cl w=64x64x3x3:cl padding=1")
    ranking = Ranker(problem, H100, Options(switches=(("vendor", True),))).ranking()
    assert ranking[0].estimate
    assert [ranked.solution.solver.family for ranked in ranking[:2]] == ["hopper", "hopper"]


@needs_triton
@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("line", "is_vendors"),
    [
        ("conv fwd tf32 x=96x128x28x28:cl w=128x128x3x3:cl padding=1", False),
        ("conv wrw tf32 x=96x128x28x28:cl w=128x128x3x3:cl padding=1", False),
        ("conv fwd fp32 x=12x64x56x56 w=64x64x9x9 padding=4", True),
    ],
)
def test_on_hopper_the_vendor_gets_a_problem_only_if_it_won_nearby(line, is_vendors):
    best = Ranker(parse_problem(line), H100, Options(switches=(("vendor", True),))).ranking()[0]
    assert (best.source, best.solution.solver.family == "vendor") == ("heuristic", is_vendors)


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_a_neighbour_may_have_timed_a_solver_that_has_no_estimate():
    record = next(
        record for record in shipped_records() if any(entry.solver == "conv.unfused.sums" for entry in record.entries)
    )
    assert Ranker(parse_problem(record.problem).halved(), H100, CURRENT.get()).ranking()[0].estimate


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_tuning_starts_with_what_runs_today():
    problems = [parse_problem(record.problem) for record in shipped_records()[::40]]
    for problem in [*problems, *filter(None, (problem.halved() for problem in problems))]:
        ranker = Ranker(problem, H100, CURRENT.get())
        assert tune.untried(problem, H100, CURRENT.get(), afresh=True)[0] == ranker.untuned()
        assert ranker.untuned() == ranker.ranking()[0].solution


def shipped_records(primitive="conv"):
    return [
        database.shipped_record(H100.identity, line) for line in database.shipped_problems(H100.identity, primitive)
    ]


@needs_triton
@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    "primitive",
    sorted({*registry.primitive_names()} - {*OP_PRIMITIVES, "adam", "attention", "chain", "ctc", "rnn", "weights"}),
)
def test_every_shipped_record_is_whole_and_its_winner_is_chosen(caplog, primitive):
    records = shipped_records(primitive)
    assert len(records) > 40
    for record in records:
        transforms = [name for name in ("conv.winograd", "conv.fft") if name in record.line()]
        everything = Options(switches=tuple((name, True) for name in ("vendor", *transforms)))
        ranker = Ranker(parse_problem(record.problem), H100, everything)
        best = ranker.ranking()[0]
        # Its speed alone must not bring back a vendor that has stepped back, as from unchecked statistics.
        leads = ranker.defaults[0].solver.family == "vendor"
        least = min(e.seconds for e in record.entries if e.seconds and (leads or ".vendor." not in e.solver))
        expected = len(record.entries), "system-db", least
        assert (len(ranker.entries), best.source, best.seconds) == expected, record.problem
    assert not caplog.text


def layer_of(line):
    """The convolution, also of a problem that gathers a norm's sums with it."""
    problem = parse_problem(line)
    return getattr(problem, "conv", problem)


@needs_triton
@pytest.mark.usefixtures("shipped")
def test_a_shipped_layer_is_guessed_well_from_the_other_layers(monkeypatch):
    records = {record.problem: record for record in shipped_records() if " w=" in record.problem}
    weights = {line: layer_of(line).w.shape for line in records}
    replayed = CURRENT.get()._replace(cuda_graphs=True)  # the records hold GPU time, and none of the host's
    shares = []
    for line, record in list(records.items())[::3]:
        others = [other for other in records if weights[other] != weights[line]]
        monkeypatch.setattr(database, "shipped_problems", lambda *_, others=others: others)
        guess = next(iter(Ranker(parse_problem(line), H100, replayed).guesses))
        times = {(e.solver, e.config): e.seconds for e in record.entries if e.seconds and ".vendor." not in e.solver}
        shares.append(min(times.values()) / times.get((guess.solver.id, str(guess.config)), 4 * min(times.values())))
    assert statistics.geometric_mean(shares) >= 0.85


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(("name", "count"), [("unrecorded.txt", 40), ("unrecorded-groups.txt", 10)])
def test_the_benchmarks_unrecorded_layers_are_in_no_record(name, count):
    def layers(problems):
        return {(problem.w.shape, problem.stride) for problem in problems}

    unrecorded = layers(listed_problems(ROOT / "benchmarks" / name))
    recorded = layers(layer_of(line) for line in database.shipped_problems(H100.identity, "conv") if " w=" in line)
    assert (len(unrecorded), unrecorded & recorded) == (count, set())


@needs_triton
@pytest.mark.usefixtures("shipped")
@pytest.mark.sampled(3)
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("layout", ["", ":cl"])
@pytest.mark.parametrize(
    "layer",
    [
        "x=8x3x{h}x{w}{cl} w=64x3x7x7{cl} stride=2 padding=3",
        "x=8x128x{h}x{w}{cl} w=128x128x3x3{cl} padding=1",
        "x=8x256x{h}x{w}{cl} w=1024x256x1x1",
        "x=8x256x{h}x{w}{cl} w=512x256x1x1 stride=2",
        "x=8x72x{h}x{w}{cl} w=72x1x5x5 padding=2 groups=72",
    ],
)
def test_guesses_for_other_sizes_need_at_most_three_more_kernels(layer, layout, direction):
    each = []
    for size in (8 + step * 131 % 300 for step in range(40)):
        problem = parse_problem(f"conv {direction} fp16 {layer.format(h=size, w=size + size % 5, cl=layout)}")
        solution = Ranker(problem, H100, CURRENT.get()).ranking()[0].solution
        heuristic.note_use(solution, H100)
        each.append(set(solution.specializations(H100)))
    assert any(each)
    assert len(set().union(*each) - each[0]) <= 3


@pytest.mark.parametrize("layout", ["", ":cl"])
def test_the_shipped_workaround_covers_what_was_seen_and_no_more(monkeypatch, layout):
    monkeypatch.setattr(torch, "__version__", "2.11.0+cu130")
    monkeypatch.delenv("SOLVENT_VENDOR")
    seen = parse_problem(f"conv wrw fp32 x=8x24x14x14{layout} w=64x24x5x5{layout} padding=2")

    def is_off(problem, chip=H100):
        vendor = next(s for s in registry.solvers_for(problem) if s.family == "vendor")
        return "workaround" in str(why_excluded(vendor, problem, chip, Options()))

    assert is_off(seen)
    assert is_off(replace(seen, deterministic=True))
    assert not any(map(is_off, (replace(seen, tf32=True), replace(seen, direction="fwd"))))
    assert not is_off(seen, replace(H100, name="A100", arch="sm_80"))
