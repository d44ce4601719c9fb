"""The default limit on workspace, and the user's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import batch_norm_problems, conv_problems, fold_problems
from support import CPU, DEVICE, H100, PROBLEM, Planted, Sized, chosen, store

import solvent
from solvent.core import database
from solvent.core.candidates import candidates
from solvent.core.find import Outcome
from solvent.core.options import Options
from solvent.core.ranking import Knowledge
from solvent.core.registry import parse_problem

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
        monkeypatch.setattr(sized, "build", lambda p, d, config: 1 / 0 if config.size == 1 else build(p, d, config))
    assert chosen()[1] == "size=2"


def test_a_named_solution_is_held_only_to_the_users_limit(greedy, tmp_path, command):
    solvent.Solution(LINE, greedy.id, BIG).save(tmp_path / "saved.json")
    assert solvent.Solution.load(tmp_path / "saved.json").compile().workspace_bytes > PROBLEM.data_bytes + SPARE
    with solvent.options(workspace_limit=SPARE), pytest.raises(solvent.SolventError, match="SOLVENT_WORKSPACE_LIMIT="):
        solvent.Solution.load(tmp_path / "saved.json")
    greedy.sizes = [LARGE]
    assert "default limit" in command(f"{LINE} -S {greedy.id}", status=2)


@pytest.mark.parametrize("value", ["-1", "1.5GiB", "lots", "5 parsecs"])
def test_a_bad_limit_is_an_error(command, monkeypatch, value):
    monkeypatch.setenv("SOLVENT_WORKSPACE_LIMIT", value)
    assert f"SOLVENT_WORKSPACE_LIMIT={value} must be" in command(LINE, status=2)


def test_a_lookup_plans_only_what_it_may_choose(plant, monkeypatch):
    sized, planned, plan = plant(Sized(range(1, 30))), [], Planted.plan
    store(sized, {f"size={size}": 100 - size for size in sized.sizes})
    monkeypatch.setattr(Planted, "plan", lambda *arguments: planned.append(arguments[-1].size) or plan(*arguments))
    assert str(Knowledge(PROBLEM, DEVICE, Options()).ranking()[0].solution.config) == "size=29"
    assert planned == [1, 29]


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


@pytest.mark.parametrize(
    ("line", "device"),
    [
        ("conv wrw fp16 x=1x4096x4x4 w=4096x4096x3x3", CPU),
        ("conv wrw fp16 x=1x4096x4x4 w=4096x4096x3x3", H100),
        ("conv bwd fp16 x=1x2048x7x7 w=2048x2048x2x2", CPU),
        ("conv fwd fp64 x=1x4096x4x4 w=4096x4096x3x3:0x0x0x0", H100),
        ("fold fold fp16 x=1x1x16384x16384 columns=1x9x268369924:0x0x0 kernel=3", CPU),
    ],
)
def test_the_default_rises_to_the_leanest_solution_where_none_would_fit(line, device):
    problem = parse_problem(line)
    everything = candidates(problem, device, Options(workspace_limit=2**60))
    leanest = min(solution.plan(device).workspace_bytes for solution in everything)
    assert problem.data_bytes + SPARE < leanest <= max(needs(problem, device)) <= leanest + SPARE
