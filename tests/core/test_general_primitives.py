"""Narrow types, device scales, valid ranges and lists, through a primitive that the core has never heard of."""

import importlib
import json
import math
import shlex

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import DEVICE, ROOT, past_the_end

import solvent.ops
from solvent.cli.main import main
from solvent.core import registry
from solvent.core.heuristics.candidates import candidates
from solvent.core.measure.find import Outcome, find
from solvent.core.measure.timing import Stopwatch
from solvent.core.measure.verification import random_inputs
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Config, Solution
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework import named_primitive
from solvent.framework.problem_lines import Line, words_of
from solvent.runtime import language
from solvent.runtime.dtypes import DATA_TYPES, epsilon

NARROW = ("int8", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
LISTS = (
    "scale=scalar@4/fp32 totals=3x5/fp32,2of7/bf16,3x5/fp32,2of7/bf16,scalar/fp64,200x90:1x200/fp32 others=3of4/int32"
)
DECAY = f"requantize decay fp32 {LISTS.replace('/fp32', '')}"


def convert(kind):
    return f"requantize convert {kind} source=300x200@1 {LISTS}"


@pytest.fixture(autouse=True)
def requantize(monkeypatch):
    """Puts the primitive's folder among Solvent's, and has its references take small samples."""
    monkeypatch.setattr(solvent.ops, "__path__", [*solvent.ops.__path__, str(ROOT / "tests/support/extra_ops")])
    monkeypatch.setattr(named_primitive, "sample_limit", lambda tensor: 1)
    caches = (registry._packages, registry.primitive_names)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def trial_of(line, fault):
    problem = parse_problem(line)
    planted = importlib.import_module("solvent.ops.requantize.solvers.composed").Composed(problem.direction, fault)
    return find([Solution(problem, planted, Config())], DEVICE, repeats=0)[0]


@pytest.fixture
def unsampled(monkeypatch):
    """The position of an element that the reference's sample leaves out."""

    def edges(size, count, generator):
        return torch.arange(count, device=generator.device) + (size - count) * (count < size)

    monkeypatch.setattr(named_primitive, "sample_positions", edges)
    position = 1, 1
    assert trial_of(convert("int8"), lambda given, results: results["negated"][position].add_(1)).reason is None
    return position


@pytest.mark.parametrize("line", [*map(convert, NARROW), DECAY])
def test_a_right_solver_passes_find(line):
    problem = parse_problem(line)
    assert str(problem) == line
    (trial,) = find(candidates(problem, DEVICE, Options()), DEVICE)
    assert (trial.outcome, trial.reason) == (Outcome.VERIFIED, None)
    assert [part.name for part in trial.parts] == [*problem.named_outputs, *(f"totals[{i}]" for i in range(8))]


def test_the_right_results_include_those_that_look_like_poison():
    problem = parse_problem(convert("int8"))
    invoker = candidates(problem, DEVICE, Options())[0].build(DEVICE)
    results = dict(zip(problem.named_outputs, invoker(*random_inputs(problem, DEVICE)), strict=True))
    assert {-128, 127} <= set(results["scaled"].unique().tolist())
    assert (results["negated"] == -1).any()
    assert (results["halved"] == -1).any()
    assert results["log"].isneginf().any()
    assert results["log"].isnan().any()


@pytest.mark.parametrize("kind", NARROW)
@pytest.mark.parametrize("name", ["scaled", "negated", "halved", "log", "bucket"])
def test_one_unwritten_element_is_caught_outside_the_sample(unsampled, kind, name):
    def skips_one(given, results):
        bits = given[name].view(torch.uint8).view(*given[name].shape, -1)
        before = bits[unsampled].clone()
        given[name].copy_(results.pop(name))
        bits[unsampled] = before

    trial = trial_of(convert(kind), skips_one)
    assert trial.outcome is Outcome.WRONG
    assert trial.reason.startswith(f"{name}: left ")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("halved", math.nan, "NaN or infinity"),
        ("halved", -math.inf, "NaN or infinity"),
        ("log", math.inf, "NaN or infinity"),
        ("bucket", 4, "left 4 in an output whose values lie from 0 to 3"),
        ("bucket", -2, "left -2 in an output"),
    ],
)
def test_an_invalid_value_is_caught_outside_the_sample(unsampled, name, value, reason):
    trial = trial_of(convert("e5m2"), lambda given, results: results[name][unsampled].fill_(value))
    assert trial.outcome is Outcome.WRONG
    assert reason in trial.reason


def replacing(name, function):
    return lambda given, results: results.update({name: function(given["source"].float(), given["scale"])})


FAULTS = {
    "wraps around": (replacing("scaled", lambda x, scale: (x * scale).round().long()), "scaled: "),
    "truncates": (replacing("scaled", lambda x, scale: (x * scale).trunc().clamp(-128, 127)), "scaled: "),
    "ignores the scale": (replacing("scaled", lambda x, scale: x), "scaled: "),
    "is off by one": (replacing("negated", lambda x, scale: 1 - x.trunc()), "negated: "),
    "has no -inf": (replacing("log", lambda x, scale: x.log().clamp(min=-1e38)), "log: "),
    "has no NaN": (replacing("log", lambda x, scale: x.abs().log()), "log: "),
    "has NaN for -inf": (replacing("log", lambda x, scale: x.log() * x / x), "log: "),
    "has -inf for a number": (replacing("log", lambda x, scale: (x * (x < 50)).log()), "log: "),
    "changes the scale": (lambda given, results: given["scale"].add_(1), "changed an input"),
    "updates one tensor twice": (lambda given, results: given["totals"][4].add_(0.85), "totals[4]: "),
    "spoils a 0-d tensor": (lambda given, results: given["totals"][6].mul_(1.001), "totals[6]: "),
    "writes past an updated tensor": (lambda given, _: past_the_end(given["totals"][1]).zero_(), "changed an input"),
    "changes a list that it only reads": (lambda given, results: given["others"][2].add_(1), "changed an input"),
    "writes past a 1-byte output": (lambda given, _: past_the_end(given["scaled"]).fill_(-1), "outside an output"),
}


@pytest.mark.parametrize("kind", ["int8", "e4m3"])
@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(kind, fault, reason):
    trial = trial_of(convert(kind), fault)
    assert trial.outcome is Outcome.WRONG
    assert reason in trial.reason


def test_a_problem_without_outputs_is_judged_by_its_updates():
    trial = trial_of(DECAY, lambda given, results: given["totals"][7][-1, -1].zero_())
    assert trial.reason.startswith("totals[7]: 1 of ")


def test_timing_gives_updated_inputs_their_values_back():
    problem = parse_problem(DECAY)
    inputs = random_inputs(problem, DEVICE)
    before = [inputs[i].clone() for i in problem.updated]
    assert Stopwatch(inputs, problem.bytes, DEVICE).seconds(candidates(problem, DEVICE, Options())[0].build(DEVICE)) > 0
    assert all(torch.equal(inputs[i], old) for i, old in zip(problem.updated, before, strict=True))


@pytest.mark.parametrize("line", [convert("e4m3"), DECAY])
def test_the_driver_runs_its_line(line, capsys):
    assert main([*line.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["problem"], result["verified"]) == (line, True)


def test_halving_shortens_long_lists_and_then_shrinks_large_tensors():
    problem, lines = parse_problem("requantize decay fp32 scale=scalar totals=12of16x8,4of3 others=totals/int8"), []
    while problem := problem.halved():
        lines.append(str(problem).split(maxsplit=4)[-1])
    assert lines[:2] == ["totals=8of16x8 others=totals/int8", "totals=8of8x8 others=totals/int8"]
    assert lines[-1] == "totals=8of2x8 others=totals/int8"


def test_a_scalar_may_have_the_name_of_an_absent_tensor(monkeypatch):
    problem = parse_problem("requantize decay fp32 scale=scalar totals=2of3")
    monkeypatch.setattr(type(problem), "scalars", {"source": 1.0})
    assert problem.by_name("abcd") == {"totals": "ab", "scale": "c", "source": "d"}


def test_bytes_count_every_tensor_in_its_own_type():
    problem = parse_problem("requantize decay fp32 scale=scalar totals=3of10/bf16 others=totals/int8")
    assert (problem.data_bytes, problem.updated_bytes) == (4 + 60 + 30, 60)


SPECS = st.sampled_from(
    [
        TensorSpec.dense((), torch.float32),
        TensorSpec.dense((7,), torch.float32),
        TensorSpec((7,), (1,), torch.int8, 1),
        TensorSpec.dense((2, 3, 4), torch.float8_e4m3fn, channels_last=True),
    ]
)
REPEATS = st.tuples(st.lists(SPECS, min_size=1, max_size=4), st.integers(1, 5)).map(lambda pair: pair[0] * pair[1])
SPEC_LISTS = st.lists(REPEATS, min_size=1, max_size=4).map(lambda runs: tuple(spec for run in runs for spec in run))


@given(SPEC_LISTS, SPEC_LISTS)
def test_lists_parse_back(first, second):
    lists = {"a": first, "b": second, "c": first}
    line = Line("any", ["fwd", "fp32", *words_of(lists, torch.float32)])
    assert {name: line.tensor_list(name) for name in lists} == lists


def test_repeats_print_once_and_need_no_quotes_in_a_shell():
    shapes = [(50257, 768), *[(768, 2304)] * 48, (768,)]
    lists = {
        name: tuple(TensorSpec.dense(s, dtype) for s in shapes)
        for name, dtype in (("a", torch.half), ("b", torch.float))
    }
    assert words_of(lists, torch.half) == ["a=50257x768,48of768x2304,768", "b=a/fp32"]
    assert shlex.join(LISTS.split()) == LISTS


@pytest.mark.parametrize(
    "words",
    [
        *(f"totals={text}" for text in ("", "3,", ",3", "0of3", "3of", "of4", "2of2of3", "3/fp12", "3x0", "3@1")),
        "totals=999999of3,999999of3",
        "totals=totals",
        "totals=others others=totals",
        "totals=source",
        "totals=3@2/fp16 others=totals/fp32",
    ],
)
def test_a_bad_list_is_a_usage_error(words):
    with pytest.raises(UsageError):
        parse_problem(f"requantize decay fp32 scale=scalar {words}")


@pytest.mark.parametrize(
    "line",
    [
        "requantize fwd fp32 scale=scalar",
        "requantize decay fp32",
        "softmax fwd int8 x=4x4 dims=1",
        "softmax fwd fp32 x=4x4/int8 dims=1",
        "softmax fwd fp32 x=scalar dims=0",
        "tensor_op fwd fp32 x=4 op=add other=4/fp16",
        "tensor_op fwd fp32 x=4 op=copy to=int8",
        "tensor_op fwd fp32 x=scalar op=copy",
        "activation fwd fp32 x=scalar function=relu",
        "conv fwd fp32 x=1x1x4 w=1x1x1/fp16",
        "conv fwd fp32 x=scalar w=scalar",
        "batch_norm fwd fp32 x=4x4 scale=e4m3",
        "fold unfold fp32 x=1x1x4 kernel=1 columns=1x1x4/fp16",
    ],
)
def test_a_primitive_refuses_what_it_does_not_declare(line):
    with pytest.raises(UsageError):
        parse_problem(line)


@pytest.mark.parametrize("dtype", DATA_TYPES, ids=str)
def test_the_table_of_types_agrees_with_triton_and_pytorch(dtype):
    row = DATA_TYPES[dtype]
    if dtype.is_floating_point:
        assert torch.full((8,), row.poison, dtype=torch.uint8).view(dtype).double().isnan().all()
        steps = torch.tensor([1 + epsilon(dtype), 1 + epsilon(dtype) / 2], dtype=torch.float64)
        assert steps.to(dtype).double().tolist() == [1 + epsilon(dtype), 1]
    if not language.UNAVAILABLE:
        from triton.runtime.jit import mangle_type

        assert mangle_type(torch.empty(1, dtype=dtype)) == f"*{row.pointer}"
        assert language.tl.str_to_ty(row.pointer, None) == getattr(language.tl, row.triton)


@pytest.mark.parametrize("command", ["find", "solvers", "solutions"])
def test_other_commands_take_a_problem_without_outputs(command, capsys):
    assert main([command, DECAY, "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["problem"] == DECAY
