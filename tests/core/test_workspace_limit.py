"""The default limit on workspace, and the user's."""

from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.helpers import CPU, DEVICE, H100, PROBLEM, Planted, Sized, assert_right, chosen, solver, store
from support.strategies import batch_norm_problems, conv_problems, fold_problems

import solvent
from solvent.activations.spec import Activation
from solvent.core import registry
from solvent.core.db import database
from solvent.core.heuristics import workspace_limit
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.ranking import Ranker
from solvent.core.measure.find import Outcome
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution

SPARE = 64 * 2**20
LARGE = 2**18 + 2**10  # in the units of Sized, just beyond the default
LINE, BIG = str(PROBLEM), f"size={LARGE}"


def needs(problem, device):
    return [solution.plan(device).workspace_bytes for solution in candidates(problem, device, Options())]


@pytest.fixture
def greedy(plant):
    return plant(Sized([LARGE, 1]))


def test_the_heuristic_find_and_tuning_keep_to_the_default(greedy):
    assert chosen() == (greedy.id, "size=1", "heuristic")
    with solvent.options(find_mode="normal"):
        chosen()
    tried = {entry.config for entry in next(database.user_records()).entries}
    space = {str(solution.config) for solution in candidates(PROBLEM, DEVICE, Options(), whole_space=True)}
    listed = {solution.config for solution in solvent.solutions(LINE)}
    assert all("size=1" in configs and BIG not in configs for configs in (tried, space, listed))


def test_a_recorded_winner_beyond_the_default_is_skipped_until_the_user_allows_it(greedy, caplog, monkeypatch):
    store(greedy, {BIG: 1, "size=1": 2})
    assert chosen() == (greedy.id, "size=1", "user-db")
    need = solvent.Solution(LINE, greedy.id, BIG).workspace_bytes
    assert f"SOLVENT_WORKSPACE_LIMIT={need}," in caplog.text
    for value in (str(need), "65MiB", "1 gib"):
        monkeypatch.setenv("SOLVENT_WORKSPACE_LIMIT", value)
        assert chosen() == (greedy.id, BIG, "user-db")
    with solvent.options(workspace_limit=need - 1):
        assert chosen()[1] == "size=1"


@pytest.mark.parametrize("failure", ["recorded", "unbuildable"])
def test_a_stand_in_keeps_to_the_limit_too(plant, monkeypatch, failure):
    sized = plant(Sized([1, LARGE, 2]))
    if failure == "recorded":
        store(sized, {"size=1": Outcome.WRONG})
    else:
        build = sized.build
        monkeypatch.setattr(sized, "build", lambda p, d, c, *plan: 1 / 0 if c.size == 1 else build(p, d, c, *plan))
    assert chosen()[1] == "size=2"


def test_a_named_solution_is_held_only_to_the_users_limit(greedy, tmp_path, command):
    solvent.Solution(LINE, greedy.id, BIG).save(tmp_path / "saved.json")
    assert solvent.Solution.load(tmp_path / "saved.json").compile().workspace_bytes > PROBLEM.data_bytes + SPARE
    with solvent.options(workspace_limit=SPARE), pytest.raises(solvent.SolventError, match="SOLVENT_WORKSPACE_LIMIT="):
        solvent.Solution.load(tmp_path / "saved.json")
    greedy.sizes = [LARGE]
    assert "default limit" in command(f"{LINE} -S {greedy.id}", status=2)
    with solvent.options(solvers={"conv": False, greedy.id: True}):
        assert solvent.Solution(LINE, greedy.id, BIG).config == BIG


@pytest.mark.parametrize("value", ["-1", "1.5GiB", "lots", "5 parsecs"])
def test_a_bad_limit_is_an_error(command, monkeypatch, value):
    monkeypatch.setenv("SOLVENT_WORKSPACE_LIMIT", value)
    assert f"SOLVENT_WORKSPACE_LIMIT={value} must be" in command(LINE, status=2)


def test_a_lookup_plans_only_what_it_may_choose(plant, monkeypatch):
    sized, planned, plan = plant(Sized(range(1, 30))), [], Planted.plan
    store(sized, {f"size={size}": 100 - size for size in sized.sizes})
    monkeypatch.setattr(Planted, "plan", lambda *arguments: planned.append(arguments[-1].size) or plan(*arguments))
    assert str(Ranker(PROBLEM, DEVICE, Options()).ranking()[0].solution.config) == "size=29"
    assert planned == [1, 29]


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("fft.fwd", "x=8x128x56x56:16777216x65536x256x1 w=128x128x9x9 y=8x128x56x56 padding=4"),
        ("winograd.f4_fwd", "x=8x1024x14x14:16777216x4096x64x1 w=1024x1024x3x3 y=8x1024x14x14 padding=1"),
    ],
)
def test_the_gaps_of_a_view_give_a_transform_no_room(name, line, device):
    problem = parse_problem(f"conv fwd fp32 {line}")
    assert registry.solution(problem, device, f"conv.{name}").workspace_bytes(device) <= problem.data_bytes + SPARE


def test_an_activation_takes_a_large_result_in_pieces(monkeypatch):
    sizes, value = [], Activation.value
    monkeypatch.setattr(Activation, "value", lambda self, z: sizes.append(z.numel()) or value(self, z))
    problem = parse_problem("conv fwd fp32 x=2x1x70x90 w=100x1x1x1 bias=100 activation=tanh:2:3")
    assert_right([registry.solution(problem, CPU, "conv.gemm.1x1_fwd")], CPU)
    assert 0 < max(sizes) < problem.y.numel / 2


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize(
    "line",
    [
        *(
            f"conv {direction} {layer}"
            for direction in ("fwd", "bwd", "wrw")
            for layer in (
                "fp16 x=4096x64x1024x1024 w=64x64x3x3 padding=1",
                "fp64 x=64x3x4096x4096:cl w=8x3x31x31",
                "bf16 x=1x192x64x960x1664 w=192x192x3x3x3",
                "fp16 x=1x1024x7x7 w=1024x1024x3x3",
            )
        ),
        "conv fwd fp16 x=512x256x224x224:0x0x0x0 w=8x256x3x3 y=512x8x222x222",
        "conv bwd fp16 x=512x4x224x224 w=512x4x3x3 y=512x512x222x222:0x0x0x0",
        "conv wrw fp16 x=512x64x224x224:1x1x1x1 w=64x64x3x3 y=512x64x222x222:0x0x0x0",
        *(
            f"conv {direction} {layer}"
            for direction in ("fwd", "bwd", "wrw")
            for layer in ("fp16 x=1x4096x4x4 w=4096x4096x3x3", "bf16 x=1x8388608x3x3 w=8388608x1x3x3 groups=8388608")
        ),
        "conv bwd fp16 x=1x2048x7x7 w=2048x2048x2x2",
        "conv fwd fp64 x=1x4096x4x4 w=4096x4096x3x3:0x0x0x0",
        "conv bwd fp64 x=1x64x1000000 w=1x64x1000000:0x0x0",
        "conv bias fp64 y=2x8000000x1:0x0x0",
        "fold fold fp16 x=1x1x16384x16384 columns=1x9x268369924:0x0x0 kernel=3",
        "conv bias bf16 y=4096x512x512x512:0x0x0x0",
        "batch_norm fwd fp16 x=4096x512x512x512:0x1x0x0",
        "batch_norm bwd fp16 x=2x1000000x7x7:cl scale=fp32 saved",
        "fold unfold fp16 x=512x64x512x512:1x1x1x1 kernel=7",
        "fold fold fp16 x=512x64x512x512 columns=512x576x260100:0x0x0 kernel=3",
    ],
)
def test_huge_problems_and_views_have_own_solutions_within_the_default(line, device):
    problem = parse_problem(line)
    assert max(needs(problem, device)) <= problem.data_bytes + SPARE


@settings(max_examples=40)
@given(
    st.sampled_from(["fwd", "bwd", "wrw", "bias"]).flatmap(conv_problems)
    | st.sampled_from(["fold", "unfold"]).flatmap(fold_problems)
    | st.sampled_from(["fwd", "bwd", "infer"]).flatmap(lambda direction: batch_norm_problems(direction, False))
)
def test_so_does_any_small_problem(problem):
    assert max(needs(problem, CPU) + needs(problem, H100)) <= problem.data_bytes + SPARE


@pytest.mark.parametrize("device", [CPU, H100], ids=["cpu", "h100"])
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_cutting_filters_keeps_both_configs_and_fits_each(direction, device):
    problem = parse_problem(f"conv {direction} fp16 x=8x4096x16x16 w=4096x4096x3x3")
    gemm = solver(f"conv.gemm.{direction}")
    sizes = [gemm.workspace_bytes(problem, device, config) for config in gemm.configs(problem, device)]
    assert len(sizes) == 2
    assert max(sizes) <= problem.data_bytes + SPARE


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_filters_in_pieces_give_the_right_data(direction, fused):
    force_into_pieces(f"conv.gemm.{direction}", conv_problems(direction, fused=fused))


def test_filters_in_pieces_give_the_right_weight_gradient():
    force_into_pieces("conv.gemm.wrw", conv_problems("wrw"))


def test_planes_in_bands_give_the_right_sums():
    force_into_pieces("fold.slices.fold", fold_problems("fold"))


def force_into_pieces(solver_id, problems):
    """Checks small problems under default limits that are fractions of their usual need."""
    forced = solver(solver_id)

    @settings(max_examples=40)
    @given(problems, st.sampled_from([0.2, 0.5, 0.8, 0.95]), st.sampled_from([CPU, DEVICE]))
    def check(problem, fraction, device):
        solution = Solution(problem, forced, forced.configs(problem, device)[0])
        usual = solution.plan(device).workspace_bytes
        assume(usual)
        with mock.patch.object(workspace_limit, "_SPARE_BYTES", int(usual * fraction) - problem.data_bytes):
            assume(solution.plan(device).workspace_bytes < usual)
            assert_right([solution], device)

    check()


@pytest.mark.parametrize(
    "line", ["conv fwd fp16 x=1x30000000x2 w=2x30000000x1:0x0x0 stride=2 padding=1", "conv bias fp16 y=1x100000000x1"]
)
def test_only_the_leanest_solutions_run_where_the_smallest_piece_exceeds_the_default(line):
    problem = parse_problem(line)
    everything = candidates(problem, CPU, Options(workspace_limit=2**60))
    leanest = min(solution.plan(CPU).workspace_bytes for solution in everything)
    assert leanest > problem.data_bytes + SPARE
    assert set(needs(problem, CPU)) == {leanest}
    with pytest.raises(solvent.SolventError, match="SOLVENT_WORKSPACE_LIMIT="):
        candidates(problem, CPU, Options(workspace_limit=leanest - 1))
