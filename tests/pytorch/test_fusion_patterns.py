"""Each entry of the table of fusable patterns is reached by a fusion plan, by `accelerate` and by the backend.

The cases are built from the table, so a new entry is tested as soon as its kinds have a line in `LAYERS`.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import random
from support.small_models import assert_alike, image, net, operations, outcome, pair
from torch.testing import assert_close

import solvent
from solvent.framework.fusion_patterns import PATTERNS, Kind, Pattern, Slot, Trait, longest_match
from solvent.ops.fusion_plan.solvers import parts
from solvent.pytorch.passes import fusion
from solvent.pytorch.passes.operators import Prologue
from solvent.pytorch.passes.patterns import PROLOGUES

LAYERS = {
    Kind.CONVOLUTION: lambda m, y: m.conv(y),
    Kind.BIAS: lambda m, y: y,  # in a graph, it is an argument of the convolution
    Kind.BATCH_NORM: lambda m, y: m.bn(y),
    Kind.GROUP_NORM: lambda m, y: m.gn(y),
    Kind.LAYER_NORM: lambda m, y: F.layer_norm(y, (6,)),
    Kind.CHANNEL_NORM: lambda m, y: F.normalize(y, dim=1) * 2.0,
    Kind.MODULATION: lambda m, y: y * m.residual[:, :, :1, :1] + m.residual[:, :, 1:2, :1],
    Kind.SCALE: lambda m, y: y * 0.2,
    Kind.RESIDUAL: lambda m, y: y + m.residual,
    Kind.ACTIVATION: lambda m, y: y.relu(),
    Kind.MAX_POOL: lambda m, y: F.max_pool2d(y, 2),
}
PLAN_STEPS = {
    Kind.CONVOLUTION: lambda plan, m: (plan.convolution(padding=1), m.conv.weight),
    Kind.BIAS: lambda plan, m: (plan.bias(), m.conv.bias),
    Kind.BATCH_NORM: lambda plan, m: (plan.batch_norm(training=m.training), *m.bn.parameters(), *[*m.bn.buffers()][:2]),
    Kind.RESIDUAL: lambda plan, m: (plan.residual(), m.residual),
    Kind.ACTIVATION: lambda plan, m: (plan.activation("relu"),),
}
# The parts of squeeze-and-excite need one another or a pooled image, so they have a test file of their own.
_APART = {Kind.SQUEEZE, Kind.EXCITE, Kind.SMALL_LINEAR}
IN_GRAPHS = [p for p in PATTERNS if not _APART & {*p.required_kinds}]


def kinds_of(pattern):
    return list(dict.fromkeys(slot.kind for slot in (pattern.anchor, *pattern.epilogue)))


def in_a_plan(pattern):
    return [kind for kind in kinds_of(pattern) if kind is not Kind.SCALE]  # which is an argument of the convolution


def model_of(pattern, kinds=None):
    """A model that fills every slot of the pattern's epilogue."""
    layers = [LAYERS[kind] for kind in kinds or kinds_of(pattern)]

    def forward(self, y):
        for layer in layers:
            y = layer(self, y)
        return y

    model = net(forward)
    model.register_buffer("residual", random(*image().shape, seed=3))
    return model.train(any(Trait.TRAINING in slot.accepts for slot in (pattern.anchor, *pattern.epilogue)))


def plan_of(pattern, model):
    plan = solvent.FusionPlan()
    return plan, [image(), *(tensor for kind in in_a_plan(pattern) for tensor in PLAN_STEPS[kind](plan, model)[1:])]


def each_of(patterns):
    return pytest.mark.parametrize("pattern", list(patterns), ids=lambda pattern: pattern.name)


@pytest.fixture
def matches(monkeypatch):
    """Lists the pattern and the kinds of each match that a plan or a graph pass gets."""
    found = []

    def spy(operators, patterns):
        if match := longest_match(operators, patterns):
            found.append((match.pattern, [each.kind for each in match.operators.values()]))
        return match

    for module in (parts, fusion):
        monkeypatch.setattr(module, "longest_match", spy)
    return found


def in_a_graph(pattern):
    return pattern, [kind for kind in kinds_of(pattern) if kind is not Kind.BIAS]


@each_of(pattern for pattern in PATTERNS if pattern.in_plans and PLAN_STEPS.keys() >= set(in_a_plan(pattern)))
@torch.no_grad()
def test_a_plan_reaches_the_entry(pattern, matches):
    plan, tensors = plan_of(pattern, model := model_of(pattern, in_a_plan(pattern)))
    (part,) = plan.explain(*tensors).parts
    assert len(part.operators) == len(in_a_plan(pattern))
    assert (pattern, in_a_plan(pattern)) in matches
    results = plan(*tensors)
    assert_close(results[0] if model.training else results, model(image()))


@each_of(IN_GRAPHS)
def test_accelerate_reaches_the_entry(pattern, matches):
    ours, theirs = pair(model_of(pattern))
    assert_alike(ours, theirs)
    assert matches == [in_a_graph(pattern)]
    with torch.no_grad():
        assert_close(ours(image()), theirs(image()))
        (layer,) = solvent.report(ours, image()).layers
    assert layer.operation.count(" + ") == len(in_a_graph(pattern)[1]) - 1
    assert "PyTorch" not in layer.runs_on


@pytest.mark.usefixtures("kernels")  # without them, a group norm leaves its activation unfused
@each_of(IN_GRAPHS)
def test_the_backend_reaches_the_entry_or_leaves_it_to_inductor(pattern, matches, graphs):
    torch.compiler.reset()
    theirs = model_of(pattern)
    ours = torch.compile(copy.deepcopy(theirs), backend="solvent", fullgraph=True)
    assert_close(outcome(ours)[:3], outcome(theirs)[:3])
    assert matches == [in_a_graph(pattern)] * pattern.before_inductor
    assert ("torch.ops.solvent" in graphs[0]) == pattern.before_inductor
    assert not (pattern.before_inductor and "aten.relu" in graphs[0])


def use_table(monkeypatch, *patterns):
    for module in (parts, fusion):
        monkeypatch.setattr(module, "PATTERNS", patterns)


@torch.no_grad()
def test_neither_plans_nor_graphs_fuse_what_the_table_lacks(monkeypatch):
    convolution, frozen, *_ = PATTERNS
    use_table(monkeypatch, convolution)
    plan, tensors = plan_of(frozen, model := model_of(frozen))
    assert [len(part.operators) for part in plan.explain(*tensors).parts] == [2, 1, 1, 1]
    assert operations(model) == ["conv2d", "batch_norm"]


@pytest.fixture
def declining_prologue(monkeypatch):
    """A table in which an activation may join the front of a convolution, whose call then runs it alone."""
    before, after = Slot(Kind.ACTIVATION, Trait.SHARED), Slot(Kind.ACTIVATION)
    use_table(monkeypatch, Pattern(name="both", prologue=(before,), anchor=Slot(Kind.CONVOLUTION), epilogue=(after,)))
    monkeypatch.setitem(PROLOGUES, Kind.ACTIVATION, Prologue(lambda *_: True, lambda *_: None))


def _overwrites_what_a_view_shows(m, x):
    view = (y := x * 2)[:]
    return m.conv(y.relu_()) * view


def _overwrites_the_input_later(m, x):
    z = m.conv((y := x * 2).relu())
    return z * y.add_(1)


@pytest.mark.usefixtures("declining_prologue")
@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.other(m.conv((x * 2).relu().relu()).relu()), ["relu + conv2d + relu", "conv2d"]),
        (lambda m, x: m.conv((y := x * 2).relu()) * y, ["relu + conv2d"]),
        (lambda m, x: m.conv((x * 2).relu_()), ["relu + conv2d"]),
        (lambda m, x: m.conv(y := (x * 2).relu()) * m.other(y), ["relu + conv2d"] * 2),
        (lambda m, x: m.conv(y := (x * 2).relu()) * y, ["conv2d"]),
        (lambda m, x: F.conv2d(x, (m.conv.weight * 2).relu()), ["conv2d"]),
        (_overwrites_what_a_view_shows, ["conv2d"]),
        (_overwrites_the_input_later, ["conv2d"]),
    ],
    ids=["epilogue first", "shared input", "in place", "two anchors", "other user", "weight", "view", "saved input"],
)
def test_a_prologue_takes_what_nothing_else_needs(forward, expected):
    ours, theirs = pair(net(forward))
    assert operations(ours) == expected
    assert_alike(ours, theirs)
