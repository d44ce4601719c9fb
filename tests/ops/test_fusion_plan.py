"""Fusion plans against PyTorch, their place in Find, and the driver's `CBAInfer`."""

import itertools
import logging
import pickle
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, KERNEL_DEVICE, KERNEL_FAMILIES, ROOT, assert_right, random, solver, store

import solvent
from solvent import FusionPlan, SolventError
from solvent.cli import layers
from solvent.core import registry
from solvent.core.db import database
from solvent.core.measure.verification import Checker
from solvent.core.registry import parse_problem
from solvent.core.solver import Config, Solution
from solvent.miopen.logs.lines import problems_in
from solvent.ops.fusion_plan import primitive

FUSED, UNFUSED = "chain.fused.fwd", "chain.unfused.fwd"
LAYER = "-n 2 -c 3 -H 6 -W 6 -k 4"
LOG = "MIOpen(HIP): Command [LogCmdFusion] ./bin/MIOpenDriver"
SHAPE = 3, 4, 5, 6


def normalized(x, scale, shift, dims):
    var, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) * (var + 1e-5).rsqrt() * scale + shift, mean, (var + 1e-5).rsqrt()


def case(words, dtype=torch.float64, channels_last=False):
    """A plan of forward operators, its tensors, and what PyTorch makes of them in float64."""
    seeds = itertools.count()

    def new(*shape):
        return random(*shape, dtype=dtype, seed=next(seeds))

    x = new(*SHAPE).contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    plan, tensors, y, others = FusionPlan(), [x], x.double(), []
    for word in words.split():
        if word.startswith("conv"):
            alpha = 0.5 if word == "conv*" else 1.0
            plan.convolution(padding=1, alpha=alpha)
            tensors.append(new(4, 4, 3, 3) / 4)
            y = alpha * F.conv2d(y, tensors[-1].double(), padding=1)
        elif word == "bias":
            plan.bias()
            tensors.append(new(4))
            y = y + tensors[-1].view(-1, 1, 1)
        elif word.startswith("residual"):
            beta = -2.0 if word == "residual*" else 1.0
            plan.residual(beta=beta)
            tensors.append(new(*SHAPE))
            y = y + beta * tensors[-1].double()
        elif word.startswith(("infer", "train")):
            each, training = word.endswith("_each"), word.startswith("train")
            plan.batch_norm(training=training, per_activation=each)
            scale, shift, mean, var = (new(1, *(SHAPE[1:] if each else (4, 1, 1))) for _ in range(4))
            tensors += [scale, shift, *((None, None) if training else (mean, var.exp_()))]
            if training:
                y, *saved = normalized(y, scale, shift, (0,) if each else (0, 2, 3))
                others += [t if each else t.flatten() for t in saved]
            else:
                y = (y - mean) / (var.double() + 1e-5).sqrt() * scale + shift
        else:
            plan.activation(word)
            y = {"relu": F.relu, "silu": F.silu, "power:1:1:2": lambda z: (1 + z).relu() ** 2}[word](y)
    return plan, tensors, [y, *others]


def assert_close(results, expected, **tolerance):
    results = results if isinstance(results, tuple) else [results]
    torch.testing.assert_close([result.double() for result in results], expected, **tolerance)


def sizes(explanation):
    return [len(part.operators) for part in explanation.parts]


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        ("conv bias", [2]),
        ("conv relu", [2]),
        ("conv bias silu", [3]),
        ("conv* residual* bias relu", [4]),
        ("conv bias residual* relu", [4]),
        ("conv bias infer relu", [4]),
        ("conv* infer residual* silu", [4]),
        ("conv infer bias", [2, 1]),
        ("conv residual infer relu", [2, 2]),
        ("conv bias infer_each relu", [2, 2]),
        ("conv bias train relu", [2, 2]),
        ("infer relu", [2]),
        ("infer_each relu", [2]),
        ("train residual relu", [3]),
        ("train_each relu", [2]),
        ("infer residual* relu", [1, 1, 1]),
        ("conv bias power:1:1:2", [2, 1]),
        ("relu bias conv relu conv bias bias", [1, 1, 2, 2, 1]),
        ("train train relu", [1, 2]),
        ("conv", [1]),
    ],
)
def test_a_plan_is_fused_by_default_and_right_either_way(words, parts):
    plan, tensors, expected = case(words, channels_last=len(words) % 2 == 0)
    default = plan.explain(*tensors)
    assert (sizes(default), default.fused) == (parts, max(parts) > 1)
    assert (default.solver, default.source) == (FUSED if default.fused else UNFUSED, "heuristic")
    assert_close(plan(*tensors), expected)
    with solvent.options(solvers={"chain.fused": False}):
        assert sizes(plan.explain(*tensors)) == [1] * sum(parts)
        results = plan(*tensors)
    assert_close(results, expected)
    assert (results[0] if len(expected) > 1 else results).stride() == tensors[0].stride()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("words", ["conv bias infer relu", "conv* residual* bias relu", "train_each relu"])
@pytest.mark.parametrize("is_fused", [True, False])
def test_plans_on_kernels(words, is_fused, monkeypatch):
    if reason := KERNEL_DEVICE.why_no_kernels():
        pytest.skip(reason)
    monkeypatch.setattr("solvent.ops.fusion_plan.plan.describe", lambda _: KERNEL_DEVICE)
    plan, tensors, expected = case(words, torch.float32, channels_last=True)
    with solvent.options(solvers={FUSED: is_fused}), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert {part.solver.split(".")[1] for part in plan.explain(*tensors).parts} <= set(KERNEL_FAMILIES)
        assert_close(plan(*tensors), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize(("order", "per_activation"), [("na", False), ("na", True), ("an", False), ("naana", True)])
def test_backward_operators_are_the_gradient_of_their_forward_order(order, per_activation, is_fused):
    x, dy, plan = random(*SHAPE, grad=True), random(*SHAPE, seed=1), FusionPlan()
    y, tensors, wanted = x, [dy, x], [x]
    for seed, letter in enumerate(order):
        if letter == "a":
            plan.activation_backward("silu")
            y = F.silu(y)
        else:
            plan.batch_norm_backward(per_activation=per_activation)
            shape = (1, *SHAPE[1:]) if per_activation else (1, 4, 1, 1)
            parameters = random(*shape, grad=True, seed=seed), random(*shape, grad=True, seed=seed + 9)
            y, *saved = normalized(y, *parameters, (0,) if per_activation else (0, 2, 3))
            tensors += [*parameters, *saved]
            wanted += parameters
    dx, *others = torch.autograd.grad(y, wanted, dy)
    with torch.no_grad(), solvent.options(solvers={FUSED: is_fused}):
        assert plan.explain(*tensors).fused == (is_fused and "na" in order)
        assert_close(plan(*tensors), [dx, *(t if per_activation else t.flatten() for t in others)])


def test_forward_and_backward_operators_mix():
    x, z, bias = random(*SHAPE), random(*SHAPE, seed=1), random(4)
    plan = FusionPlan().activation("abs").activation_backward().bias().activation_backward("leaky_relu:0.5")
    assert plan.arguments == ("input", "forward_input", "bias", "forward_input2")
    assert_close(plan(x, z, bias, x), [(x.abs() * (z > 0) + bias.view(-1, 1, 1)) * torch.where(x > 0, 1, 0.5)])


def test_a_plan_takes_new_tensors_shapes_and_numbers_and_selects_once_for_each_shape(monkeypatch):
    plan = FusionPlan().convolution(padding="same", groups=2).residual(beta=3).convolution(stride=[2])
    assert plan.arguments == ("input", "weight", "residual", "weight2")
    w, w2 = random(4, 2, 2), random(5, 4, 1)

    def check(length, seed, **numbers):
        x, z = random(2, 4, length, seed=seed), random(2, 4, 2 * length, seed=seed)[..., ::2]
        y = F.conv1d(F.conv1d(F.pad(x, (0, 1)), w, groups=2) + numbers.get("beta", 3) * z, w2, stride=2)
        assert_close(plan(x, w, weight2=w2, residual=z, **numbers), [numbers.get("alpha2", 1) * y])

    check(7, 0)
    check(9, 0, alpha2=2)
    for module in ("ops.fusion_plan.plan", "framework.parts"):
        monkeypatch.setattr(f"solvent.{module}.select", None)
    check(7, 1, beta=0.25)
    check(9, 2, alpha2=-1.5)


@pytest.mark.parametrize("per_activation", [False, True])
def test_training_updates_running_statistics_of_any_layout(per_activation):
    x = random(*SHAPE).contiguous(memory_format=torch.channels_last)
    shape, dims = (SHAPE[1:], (0,)) if per_activation else ((4,), (0, 2, 3))
    scale, shift, mean, var = (random(*shape, 2, seed=seed)[..., 0] for seed in range(4))
    expected = [mean.lerp(x.mean(dims), 0.25), var.lerp(x.var(dims), 0.25)]
    plan = FusionPlan().batch_norm(training=True, per_activation=per_activation).activation()
    plan(x, scale, shift, mean, var, momentum=0.25)
    assert_close((mean, var), expected)


def test_16_bit_parameters_get_wide_gradients():
    x, ones = random(*SHAPE, dtype=torch.float16), torch.ones(4, dtype=torch.float16, device=DEVICE.torch_device)
    _, *saved = FusionPlan().batch_norm(training=True)(x, ones, ones)
    dx, _, dshift = FusionPlan().batch_norm_backward()(torch.full_like(x, 1024), x, ones, ones, *saved)
    assert (dx.dtype, dshift.tolist()) == (torch.float16, [1024 * 90] * 4)


def test_autocast_and_compilation_change_nothing():
    plan, tensors, _ = case("conv bias infer relu", torch.float32)
    expected = plan(*tensors)
    with torch.autocast(DEVICE.torch_device.type):
        assert torch.equal(plan(*tensors), expected)
    assert torch.equal(torch.compile(lambda *given: plan(*given) * 2, backend="eager")(*tensors), expected * 2)


@pytest.mark.gpu
def test_a_graph_captures_a_first_call_and_a_warm_one():
    plan, tensors, expected = case("conv bias train relu", torch.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(2):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = plan(*tensors)
            graph.replay()
            assert_close(results, expected, rtol=1e-4, atol=1e-4)
            assert_close(plan(*tensors), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": lambda t: t[:, :2]}, r"operator 1 \(convolution\): .*to have 2 channels"),
        ({"weight": lambda t: t.float()}, r"operator 1 \(convolution\): weight has type torch.float32"),
        ({"weight": lambda t: t.requires_grad_()}, r"weight requires a gradient.*no_grad"),
        ({"bias": lambda t: t[:3]}, r"operator 2 \(bias\): bias must have the shape \[4\], not \[3\]"),
        ({"bias": lambda t: None}, r"operator 2 \(bias\): bias must be a tensor"),
        ({"bias": lambda t: t.long()}, r"operator 2 \(bias\): bias has type torch.int64"),
        ({"scale": lambda t: t.half()}, r"operator 3 \(batch_norm\): scale has type torch.float16"),
        ({"running_var": lambda t: None}, r"operator 3 \(batch_norm\): running_mean and running_var"),
        ({"residual": lambda t: t[:1]}, r"operator 4 \(residual\): residual must have the shape \[3, 4, 5, 6\]"),
        ({"residual": lambda t: t.to("meta")}, r"operator 4 \(residual\): .*residual device"),
        ({"input": lambda t: t[:0]}, "input=0x4x5x6 is empty"),
        ({"input": lambda t: t[0, 0, 0]}, "input must have at least 2 dimensions"),
        ({"eps": lambda t: -1}, "eps must not be negative"),
        ({"beta": lambda t: "2"}, "beta must be a real number"),
        ({"gamma": lambda t: 2}, "takes input, weight, bias, .* by name alpha, eps, beta, but got gamma"),
    ],
)
def test_a_mistake_in_a_call_names_its_operator_and_argument(changes, message):
    plan, tensors, _ = case("conv bias infer residual")
    given = dict(zip(plan.arguments, tensors, strict=True))
    with pytest.raises((SolventError, TypeError), match=message):
        plan(**given | {name: change(given.get(name)) for name, change in changes.items()})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: FusionPlan()(x), "no operator"),
        (lambda x: FusionPlan().bias()(x), "lacks bias"),
        (lambda x: FusionPlan().activation()(x, x), "takes input, but got 2 arguments"),
        (lambda x: FusionPlan().activation()(x, input=x), "got input twice"),
        (lambda x: FusionPlan().bias().activation("rleu"), r"operator 2 \(activation\): unknown activation"),
        (lambda x: FusionPlan().convolution(stride=0)(x, x), r"operator 1 \(convolution\): .*stride=0"),
        (lambda x: FusionPlan().activation_backward()(x, x[0]), r"\(activation_backward\): forward_input must have"),
        (lambda x: parse_problem("chain fwd fp32 x=2x3"), "needs an operator"),
        (lambda x: parse_problem("chain fwd fp32 x=2x3 relu"), "unknown field 'relu'; .* activation"),
        (lambda x: parse_problem("chain fwd fp32 x=2x3x4 bias conv"), r"operator 2 \(conv\): .*lacks w="),
    ],
)
def test_a_mistake_in_a_plan_is_named(mistake, message):
    with pytest.raises((SolventError, TypeError), match=message):
        mistake(random(*SHAPE))


def test_find_compares_fused_with_unfused_on_parts_that_it_has_searched():
    plan, tensors, expected = case("infer relu")
    with solvent.options(find_mode="normal"):
        assert_close(plan(*tensors), expected)
    found = plan.explain(*tensors)
    record = database.user_record(DEVICE.identity, found.problem)
    assert {entry.solver for entry in record.entries} == {FUSED, UNFUSED}
    assert (found.solver, found.source) == (record.best.solver, "user-db")
    parts = registry.with_parts([parse_problem(found.problem)])[:-1]
    assert [bool(database.user_record(DEVICE.identity, str(part))) for part in parts] == [True] * 3


def test_a_record_can_choose_unfused_and_switches_reach_the_parts():
    plan, tensors, _ = case("conv bias relu")
    problem = parse_problem(plan.explain(*tensors).problem)
    store(solver(FUSED), {"default": 20}, problem)
    store(solver(UNFUSED), {"default": 10}, problem)
    with solvent.options(solvers={"activation.vendor": True, "activation": False}):
        found = plan.explain(*tensors)
    assert (found.fused, found.solver, found.parts[2].solver) == (False, UNFUSED, "activation.vendor.fwd")
    with solvent.options(solvers={"activation": False}):  # the next solution runs
        assert plan.explain(*tensors).solver == FUSED


def test_a_part_without_a_solver_is_no_failure_to_record(command):
    plan, tensors, _ = case("conv relu")
    with solvent.options(find_mode="normal", solvers={"activation": False}):
        problem = plan.explain(*tensors).problem
    assert [entry.solver for entry in database.user_record(DEVICE.identity, problem).entries] == [FUSED]
    with solvent.options(find_mode="hybrid"):
        plan(*tensors)
    assert [bool(entry.seconds) for entry in database.user_record(DEVICE.identity, problem).entries] == [True, True]
    with solvent.options(solvers={"conv": False}):
        assert [row["applicable"] for row in command(f"solvers {problem} --json")] == [False, False]
        assert "conv.gemm.fwd: switched off" in command(problem, status=2)


def test_a_call_is_logged_once_and_its_line_replays(command, caplog):
    plan, tensors, _ = case("conv relu bias")
    with solvent.options(log_calls=True), caplog.at_level(logging.INFO, "solvent.calls"):
        plan(*tensors)
    (line,) = (record.getMessage() for record in caplog.records if record.name == "solvent.calls")
    (result,) = command(line.removeprefix("solvent ") + " -i 1 --json")
    assert (result["problem"], result["verified"]) == (plan.explain(*tensors).problem, True)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "line", ["conv w=8x8x3x3 bias batch_norm residual activation=silu", "batch_norm_bwd activation_bwd=relu"]
)
def test_the_check_sees_any_one_tensor_misread(line, dtype):
    problem = parse_problem(f"chain fwd {dtype} x=4x8x6x6 {line}")
    checker, invoker = Checker(problem, DEVICE), solver(FUSED).build(problem, DEVICE)
    honest = invoker.run
    assert not checker.check(invoker, solver(FUSED)).fault
    for at in range(len(problem.inputs)):

        def misreading(inputs, *rest, at=at):
            return honest([*inputs[:at], inputs[at].roll(1, 0), *inputs[at + 1 :]], *rest)

        invoker.run = misreading
        assert "elements are wrong" in checker.check(invoker, solver(FUSED)).fault


@pytest.mark.parametrize(
    "line",
    ["conv w=4x8x1x1 batch_norm per_activation residual", "bias batch_norm training running=fp32 batch_norm_bwd"],
)
def test_a_large_plan_is_checked_on_a_sample(line, monkeypatch):
    problem, whole = parse_problem(f"chain fwd fp32 x=7x8x3x3 {line}"), primitive._sample
    monkeypatch.setattr(primitive, "_sample", lambda problem, _, generator: whole(problem, 200, generator))
    assert len(primitive._sample(problem, 0, torch.Generator())[1]) < 7
    assert_right([Solution(problem, solver(UNFUSED), Config())], DEVICE)


CONV = "x=2x3x6x6 conv w=4x3x3x3"


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        (f"CBAInfer {LAYER}", f"fp32 {CONV} bias batch_norm per_activation activation=relu"),
        (f"CBAInferfp16 {LAYER} -F 1 -M 1 -m 8 -A 0.5", f"fp16 {CONV} batch_norm activation=leaky_relu:0.5"),
        (f"CBAInferbfp16 {LAYER} -F 2 -m 1", "bf16 x=2x3x6x6 batch_norm per_activation activation=sigmoid"),
        (f"CBAInfer {LAYER} -J 3 --bnMode 1 -z same", f"fp32 {CONV} padding=1 batch_norm"),
        (f"CBAInfer {LAYER} -F 4 -m 6 -B 2 -G 3 -z conv", f"fp32 {CONV} bias activation=power:1:2:3"),
        (f"CBAInfer {LAYER} --fusion_mode 5 -m gelu -u 2 -j 2", f"fp32 {CONV} stride=2x1 dilation=1x2 activation=gelu"),
        (f"CBAInfer {LAYER} -F 6 -D graph.dot", f"fp32 {CONV} bias"),
        (f"CAInferfp16 {LAYER} --spatial_dim 3 --fil_d 1", "fp16 x=2x3x1x6x6 conv w=4x3x1x3x3 activation=relu"),
        (f"{LOG} CBAInfer -F 2 -n 2 -c 3 -H 6 -W 6 -m 1", "fp32 x=2x3x6x6 batch_norm activation=relu"),
        (
            f"{LOG} CBAInferfp16 -F 4 -n 2 -c 4 -H 6 -W 6 -k 4 -y 1 -x 1 -p 0 -q 0 -u 1 -v 1 -l 1 -j 1"
            " --in_layout NHWC --fil_layout NHWC --out_layout NHWC -g 2",
            "fp16 x=2x4x6x6:cl conv w=4x2x1x1 groups=2 bias activation=relu",
        ),
    ],
)
def test_the_drivers_lines(line, meaning):
    assert problems_in(line) == [parse_problem(f"chain fwd {meaning}")]


def test_the_driver_runs_fused_and_unfused(command):
    line = f"CBAInfer {LAYER} -F 2 -M 1 -i 1"
    results = command(f"{line} --all --json")
    assert {(r["solver"], r["verified"], r["source"]) for r in results} == {(s, True, "find") for s in (FUSED, UNFUSED)}
    assert len({row["problem"] for row in command("db list --json")}) == 4  # with its parts
    out = command(f"{line} -t 1 -S chain.unfused")
    assert re.search(r"^GPU Fused Kernel Min Time Elapsed: \d+\.\d{6} ms$", out, re.M)
    assert out.endswith("Forward Activation Verifies on CPU and GPU\n")
    assert "-F/--fusion_mode must be at most 6" in command("CBAInfer -F 7", status=2)
    assert "no kernel fuses" in command(f"{line} -m 6 -S chain.fused", status=2)


def test_the_driver_fails_on_a_wrong_plan(command, plant):
    class Wrong(type(solver(FUSED))):
        def build(self, problem, device, config=None, plan=None):
            return super().build(replace(problem, operators=problem.operators[:-1]), device, config)

    plant(Wrong("chain.planted.fwd", fuses=False))
    assert "FAILED on result" in command(f"CBAInfer {LAYER} -F 5 -S chain.planted -i 1", status=1)
    assert [row["solver"] for row in command("db list --json")] == ["chain.planted.fwd"]  # no part was searched


def test_verify_and_bench_can_vary_a_plan():
    line = "chain fwd {} x={}x3x6x6{cl} conv w=4x3x3x3{cl} residual batch_norm activation_bwd=relu"
    varied = layers.varied(parse_problem(line.format("fp32", 8, cl="")), 2, "fp16", "channels_last")
    assert varied == parse_problem(line.format("fp16", 2, cl=":cl"))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["find", "tune", "verify"])
def test_other_commands_take_a_plan(command, name, monkeypatch):
    monkeypatch.delenv("SOLVENT_VENDOR")
    line = "chain fwd fp32 x=2x3 batch_norm scale=fp32 running=fp32 activation=relu"
    results = command(f"{name} {line} --json --device cpu")
    assert [result["verified"] for result in results] == [True] * {"find": 2, "tune": 4, "verify": 3}[name]
    assert results[-1]["problem"] == line


def test_the_manual():
    page, example = (ROOT / "docs" / "fusion-plans.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), example)
    assert (example["y"].shape, example["dscale"].shape) == ((8, 32, 28, 28), (32,))
    lines = re.findall(r"^solvent (CB?AInfer.*|chain .*)", page, re.M)
    assert [len(problems_in(line)) for line in lines] == [1] * 3


def test_a_plan_and_a_fused_function_pickled_by_the_first_release_load():
    plan, function = pickle.loads((ROOT / "tests" / "data" / "fusion-plan-0.1.pickle").read_bytes())
    assert vars(plan) == vars(solvent.FusionPlan().convolution().bias().activation())
    assert function is solvent.functional.convolution_activation
