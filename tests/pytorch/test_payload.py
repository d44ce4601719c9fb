"""What the custom operators' calls carry, which exported programs store, and operators that update lists of tensors."""

import functools
import json

import pytest
import torch
from core.test_general_primitives import requantize  # noqa: F401 (a fixture)
from support.helpers import DEVICE, ROOT
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import solvent
from solvent.core.measure.verification import random_inputs
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.framework import custom_ops, dispatch, payload

RELEASED = list(map(json.loads, (ROOT / "tests/data/operator-calls-0.1.jsonl").read_text().splitlines()))
"""Calls that release 0.1 recorded with symbolic sizes, each with the problem line that it printed for them."""
SOFTMAX = parse_problem("softmax fwd fp32 x=2x3 dims=1")


def call(operator, problem, text, sizes, options):
    inputs, count = list(random_inputs(problem, DEVICE)), len(problem.inputs)
    split = count - len(problem.updated)
    lists = [inputs[:split], inputs[split:count]] if problem.updated else [inputs[:count]]
    return getattr(torch.ops.solvent, operator)(*lists, inputs[count:], text, sizes, options)


@pytest.mark.parametrize("stored", RELEASED, ids=lambda stored: stored["line"])
def test_a_call_of_the_first_release_runs_its_problem_with_its_options(stored, monkeypatch):
    seen, select, problem = [], dispatch.select, parse_problem(stored["line"])
    monkeypatch.setattr(dispatch, "select", lambda *given: seen.append(given) or select(*given))
    text, options = json.dumps(stored["problem"]), json.dumps(stored["options"])
    outputs = call(stored["operator"], problem, text, stored["sizes"], options)
    assert seen[0][::2] == (problem, Options(None, 2**26, (("vendor", False),), check_numerics="warn"))
    layouts = [(spec.shape, spec.strides, spec.dtype) for spec in problem.outputs]
    assert [(t.shape, t.stride(), t.dtype) for t in outputs] == payload.decode_outputs(text, stored["sizes"]) == layouts


def test_the_first_releases_last_option_is_no_setting():
    assert payload.decode_options("[null, null, [], null, null, null, null, true]") == Options()


def test_the_stored_text_names_no_class():
    tensor = '"shape":[2,3],"strides":[3,1],"dtype":"fp32"'
    problem = f'{{"direction":"fwd","x":{{{tensor}}},"dims":[1]}}'
    assert payload.encode_problem(SOFTMAX) == (
        f'{{"version":1,"problem":{problem},"outputs":[[[2,3],[3,1],"fp32"]]}}',
        [],
    )
    settings = Options(workspace_limit=0, switches=(("vendor", False),))
    assert (
        payload.encode_options(settings)
        == '{"version":1,"options":{"workspace_limit":0,"switches":[["vendor",false]]}}'
    )
    assert payload.decode_options(payload.encode_options(settings)) == settings


@pytest.mark.parametrize(
    "line",
    [
        *(stored["line"] for stored in RELEASED),
        "conv fwd bf16 x=2x4x5x5@2 w=4x4x1x1 shift=fp32 running=bf16 deterministic",
        "conv stats fp16 x=2x4x5x5:cl w=4x4x1x1 running=fp32",
    ],
)
def test_a_problem_is_read_back(line):
    problem = parse_problem(line)
    assert payload.decode_problem(*payload.encode_problem(problem), {problem.direction: type(problem)}) == problem


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('{"version":1,"problem"', '{"version":2,"problem"', "format 2"),
        ('{"version":1,"options"', '{"version":2,"options"', "format 2"),
        ('"dims"', '"axes"', "the field 'axes'"),
        ('"fwd"', '"sideways"', "the direction 'sideways'"),
        ('"fp32"', '"fp4"', "the type 'fp4'"),
    ],
)
def test_a_call_of_a_newer_release_says_so(old, new, complaint):
    texts = payload.encode_problem(SOFTMAX)[0], payload.encode_options(Options())
    text, options = (each.replace(old, new) for each in texts)
    with pytest.raises(solvent.SolventError, match=f"exported with a newer Solvent: it uses {complaint}"):
        call("softmax", SOFTMAX, text, [], options)


@functools.cache
def define_requantize(problem_class):
    custom_ops.define("requantize", None, problem_class, max_updating_outputs=5)


@pytest.mark.parametrize("words", ["decay fp32", "convert fp32 source=3x4"])
@pytest.mark.usefixtures("requantize")
def test_an_operator_updates_a_list_among_its_inputs(words):
    problem = parse_problem(f"requantize {words} scale=1 totals=3x5,4,2x2 others=6,7")
    define_requantize(type(problem))
    *tensors, rate = random_inputs(problem, DEVICE)

    def step(*tensors):
        return list(dispatch.runner(problem, DEVICE.torch_device, Options())[0]((*tensors, rate)))

    graph = make_fx(step, tracing_mode="fake")(*tensors)
    given = [tensor.t().clone(memory_format=torch.contiguous_format).t() for tensor in tensors]
    found = torch.compile(graph, fullgraph=True, backend="aot_eager")(*given)
    before = [tensor.clone() for tensor in tensors]
    assert_close((found, given), (step(*tensors), tensors), equal_nan=True)
    assert [i for i, pair in enumerate(zip(before, given, strict=True)) if not torch.equal(*pair)] == [*problem.updated]
    with pytest.raises(solvent.SolventError, match="no derivative"):
        graph(*[tensor.requires_grad_() for tensor in tensors])
