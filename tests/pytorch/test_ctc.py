"""`accelerate` and the backend route CTC loss, and fuse it with the `log_softmax` before it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, ROOT, THOROUGH, random, run_python
from torch import nn

import solvent

WHERE = DEVICE.torch_device
FUSED = "log_softmax + ctc_loss"
TARGETS = torch.tensor([[1, 2, 2], [3, 1, 0], [4, 4, 1]], device=WHERE)
LENGTHS = [7, 6, 5], [3, 2, 3]


class Recognizer(nn.Module):
    """Takes [batch, frames, features]."""

    def __init__(self, log_probs, loss=None):
        super().__init__()
        self.head, self.log_probs, self.loss = nn.Linear(4, 5), log_probs, loss or nn.CTCLoss()
        self.to(WHERE, torch.float64)

    def forward(self, x, *lengths):
        return self.loss(self.log_probs(self.head(x)), TARGETS, *lengths)


def features(frames=7):
    return random(3, frames, 4).to(WHERE)


def assert_same(ours, theirs, x, *lengths):
    found = [
        (y := model(x, *lengths), *torch.autograd.grad(y.sum(), [*model.parameters()])) for model in (ours, theirs)
    ]
    torch.testing.assert_close(*found)


def operations(model, *arguments):
    return [layer.operation for layer in solvent.report(model, arguments).layers if "ctc" in layer.operation]


def used_twice(logits):
    log_probs = logits.log_softmax(2)
    return log_probs.transpose(0, 1) + 0 * log_probs.sum()


def changed_in_between(logits):
    log_probs = logits.log_softmax(2)
    logits.mul_(2)
    return log_probs.transpose(0, 1)


@pytest.mark.parametrize(
    ("log_probs", "loss", "operation"),
    [
        (lambda x: x.transpose(0, 1).log_softmax(2), None, FUSED),
        (lambda x: F.log_softmax(x.mT, dim=1).permute(2, 0, 1).contiguous(), nn.CTCLoss(4, "none", True), FUSED),
        (lambda x: torch.permute(torch.log_softmax(x, -1), (1, 0, 2)), solvent.functional.ctc_loss, FUSED),
        (lambda x: x.log_softmax(1).transpose(0, 1), F.ctc_loss, "ctc_loss"),
        (used_twice, None, "ctc_loss"),
        (changed_in_between, None, "ctc_loss"),
    ],
    ids=["before", "after", "solvents", "another dimension", "used twice", "changed"],
)
def test_accelerate(log_probs, loss, operation):
    original = Recognizer(log_probs, loss)
    model = solvent.accelerate(copy.deepcopy(original))
    assert_same(model, original, features(), *LENGTHS)
    assert operations(model, features(), *LENGTHS) == [operation]


@pytest.mark.parametrize("as_given", [list, lambda each: torch.tensor(each, device=WHERE)], ids=["lists", "tensors"])
def test_new_lengths_stop_compiling(enter, as_given):
    original = Recognizer(lambda x: x.log_softmax(2).transpose(0, 1))
    model = enter(copy.deepcopy(original))
    for frames in range(7, 10):
        with torch.compiler.set_stance("fail_on_recompile" if frames == 9 else "default"):
            lengths = [frames, frames - 1, frames - 2], [3, 2, 3 - frames % 2]
            assert_same(model, original, features(frames), *map(as_given, lengths))


def test_only_solvents_backend_takes_the_loss_into_its_graph(graphs):
    torch.compiler.reset()
    model = Recognizer(lambda x: x.log_softmax(2).transpose(0, 1))
    assert_same(torch.compile(model, backend="solvent", fullgraph=True), model, features(), *LENGTHS)
    assert "solvent.ctc" in graphs[0]
    assert "aten._log_softmax" not in "".join(graphs)
    torch.compiler.reset()
    assert "Solvent" not in torch.compile(model, backend="eager")(features(), *LENGTHS).grad_fn.name()


@pytest.mark.parametrize("classes", [5, 600])
def test_the_caller_may_change_the_logits_before_the_backward_pass(classes):
    class Loss(nn.Module):
        def forward(self, logits):
            return F.ctc_loss(logits.log_softmax(2), TARGETS, *LENGTHS)

    x, found = random(7, 3, classes).to(WHERE).requires_grad_(), []
    for model in (solvent.accelerate(Loss()), Loss()):
        loss = model(logits := 2 * x)
        logits.detach().zero_()
        found.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*found)
    assert operations(Loss(), x) == [FUSED]


def test_the_model_may_change_its_lengths_before_the_backward_pass(monkeypatch):
    if not DEVICE.is_gpu:  # so that the lengths stay tensors, as on a GPU
        monkeypatch.setattr("solvent.ops.ctc.arguments.is_traced", lambda: True)

    def loss(log_probs, targets, frames, lengths):
        result = F.ctc_loss(log_probs, targets, frames := frames.clone(), lengths)
        frames -= 1
        return result

    original = Recognizer(lambda x: x.repeat(1, 1, 120).log_softmax(2).transpose(0, 1), loss)
    assert_same(solvent.accelerate(copy.deepcopy(original)), original, features(), *torch.tensor(LENGTHS, device=WHERE))


def as_in_transformers(logits, labels, frames, _):
    is_label = labels > 0
    targets, lengths = labels.masked_select(is_label), is_label.sum(-1)
    log_probs = F.log_softmax(logits, dim=-1, dtype=torch.float32).transpose(0, 1)
    with torch.backends.cudnn.flags(enabled=False):
        return F.ctc_loss(log_probs, targets, frames, lengths, reduction="sum")


def test_cudnn_flags_around_the_loss(enter):
    original = Recognizer(nn.Identity(), as_in_transformers).float()
    model, arguments = enter(copy.deepcopy(original)), (features().float(), *torch.tensor(LENGTHS, device=WHERE))
    assert_same(model, original, *arguments)
    assert model(*arguments).grad_fn.name() in ("SolventCtcLossBackward", "CompiledFunctionBackward")


def test_cudnn_flags_around_more_than_the_loss_still_apply():
    def loss(logits, *arguments):
        with torch.backends.cudnn.flags(enabled=False):
            return F.ctc_loss(logits.log_softmax(2).transpose(0, 1), *arguments) + torch.backends.cudnn.enabled

    original = Recognizer(nn.Identity(), loss)
    assert_same(solvent.accelerate(copy.deepcopy(original)), original, features(), *LENGTHS)


def test_16_bit_logits_are_read_as_they_are():
    original = Recognizer(lambda x: x.float().log_softmax(2).transpose(0, 1)).bfloat16()
    model, x = solvent.accelerate(copy.deepcopy(original)), features().bfloat16()
    assert_same(model, original, x, *LENGTHS)
    assert model(x, *LENGTHS).grad_fn.state[0].problem.x.dtype == torch.bfloat16


def test_the_example_follows_pytorchs_loss_curve():
    finished = run_python(ROOT / "examples" / "transcribe.py", *([] if THOROUGH else ["--steps", "40"]))
    assert finished.returncode == 0, finished.stderr
    rows = [line.split() for line in finished.stdout.partition("\n\n")[0].splitlines()[1:]]
    _, theirs, ours = torch.tensor([list(map(float, row)) for row in rows]).T
    assert theirs[-1] < theirs[0] / 2
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0.005)
