"""The CTC functions against PyTorch's."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support.helpers import DEVICE, H100, KERNEL_DEVICE, assert_right, random, solver

import solvent
from solvent import functional
from solvent.core.heuristics.ranking import Ranker
from solvent.core.options import Options, resolved
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.errors import UsageError
from solvent.ops.ctc.solvers.direct import Recurrence

WHERE = DEVICE.torch_device
FRAMES, LENGTHS = [9, 7, 4, 0], [3, 0, 3, 0]
TARGETS = torch.tensor([[1, 2, 2], [-100, -100, -100], [4, 4, 1], [-1, -1, -1]])
"""The third sample has only one alignment."""


@pytest.fixture
def each_path(each_path, request, monkeypatch):
    monkeypatch.setenv("SOLVENT_CTC_COMPOSED" if "kernels" in request.node.name else "SOLVENT_CTC_DIRECT", "0")


def logits(*shape, dtype=torch.float64, scale=2):
    return (scale * random(*shape or (9, 4, 5))).to(WHERE, dtype).requires_grad_()


def with_gradient(function, x, *arguments, **options):
    loss = function(x, *arguments, **options)
    upstream = torch.linspace(1, 2, loss.numel()).view(loss.shape).to(loss)
    return loss, torch.autograd.grad(loss, x, upstream)[0]


def after_log_softmax(function):
    return lambda x, *arguments, **options: function(x.log_softmax(-1), *arguments, **options)


def expected(x, targets, *arguments, **options):
    """PyTorch's results for logits, on the CPU and in float64."""
    x = x.detach().cpu().double().requires_grad_()
    return with_gradient(after_log_softmax(F.ctc_loss), x, targets.cpu().clamp(min=0), *arguments, **options)


def assert_close(found, wanted, **tolerances):
    torch.testing.assert_close(found, wanted, check_device=False, check_dtype=False, equal_nan=True, **tolerances)


def on_device(*values):
    return [torch.as_tensor(each, device=WHERE) for each in values]


@pytest.mark.usefixtures("each_path")
def test_every_form_of_the_arguments():
    """With the blank 4, a target holds the blank, which PyTorch takes as a label."""
    x, joined = logits(), TARGETS[TARGETS > 0]
    narrow = [torch.tensor(each, dtype=torch.int32) for each in (FRAMES, LENGTHS)]
    for function, arguments, options in (
        (after_log_softmax(functional.ctc_loss), (TARGETS, FRAMES, tuple(LENGTHS)), (0, "none")),
        (functional.ctc_loss_with_logits, (joined.int(), *narrow), (3, "mean")),
        (functional.ctc_loss_with_logits, on_device(joined, FRAMES, narrow[1]), (4, "sum")),
    ):
        assert_close(with_gradient(function, x, *arguments, *options), expected(x, TARGETS, FRAMES, LENGTHS, *options))


@pytest.mark.usefixtures("each_path")
def test_the_gradient_of_log_probs_is_pytorchs_even_if_they_are_not_normalised():
    x, arguments = logits(), (TARGETS.clamp(min=1).to(WHERE), FRAMES, LENGTHS)
    assert_close(with_gradient(functional.ctc_loss, x, *arguments), with_gradient(F.ctc_loss, x, *arguments))


@pytest.mark.usefixtures("each_path")
def test_unbatched_input_and_no_labels_at_all():
    x = logits(6, 5)
    for targets in (torch.tensor([1, 3]), torch.zeros(0, dtype=torch.int64)):
        arguments = targets, torch.tensor(5), torch.tensor(len(targets))
        found = with_gradient(functional.ctc_loss_with_logits, x, *arguments, reduction="none")
        assert_close(found, expected(x, *arguments, reduction="none"))


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_impossible_targets(zero_infinity):
    """Too many labels, a repeat without room for its blank, and no frames."""
    x, arguments = logits(), (TARGETS.abs().clamp(max=4), [2, 7, 3, 0], [3, 2, 3, 1])
    options = {"reduction": "none", "zero_infinity": zero_infinity}
    loss, dx = with_gradient(functional.ctc_loss_with_logits, x, *arguments, **options)
    assert_close((loss, dx), expected(x, *arguments, **options))
    assert loss[[0, 2, 3]].tolist() == [0 if zero_infinity else math.inf] * 3


def test_a_zeroed_loss_has_no_gradient_even_where_the_next_function_is_infinitely_steep():
    loss = functional.ctc_loss_with_logits(x := logits(), TARGETS, [2, 7, 4, 0], LENGTHS, 0, "none", True)
    assert torch.autograd.grad(loss.sqrt().sum(), x)[0].isfinite().all()


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("scale", [30, 1000])
def test_very_confident_inputs_keep_their_digits(scale):
    """The likelihoods are below fp32's range, and below fp64's."""
    frames = 400 if DEVICE.is_gpu else 24
    x = logits(frames, 2, 6, dtype=torch.float32, scale=scale).detach().round().log_softmax(2).requires_grad_()
    arguments = torch.arange(20).view(2, 10) // 2 % 5 + 1, [frames] * 2, [10, 7]
    loss, dx = with_gradient(functional.ctc_loss, x, *arguments, reduction="none")
    wanted = with_gradient(F.ctc_loss, x.detach().cpu().double().requires_grad_(), *arguments, reduction="none")
    assert_close(loss.double(), wanted[0], rtol=1e-6, atol=0)
    assert_close(dx.double(), wanted[1], rtol=0, atol=1e-6 * scale)


@pytest.mark.usefixtures("each_path")
def test_masked_classes_and_nan_reach_only_their_own_results():
    x = logits(dtype=torch.float32).detach()
    x[:, :, 3], x[2, 0, 0], x[7:, 1], x[1, 2, 4] = -1e4, -1e4, math.nan, math.nan
    wanted = expected(x.nan_to_num(), TARGETS, FRAMES, LENGTHS, reduction="none")
    wanted[0][2], wanted[1][:4, 2] = math.nan, math.nan
    for mask in (-math.inf, -1e20):
        masked = x.masked_fill(x == -1e4, mask).requires_grad_()
        found = with_gradient(functional.ctc_loss_with_logits, masked, TARGETS, FRAMES, LENGTHS, reduction="none")
        assert_close(found, [each.float() for each in wanted])


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_input_gives_its_type_and_fp32_under_autocast(dtype):
    x, arguments = logits(dtype=dtype), (TARGETS, FRAMES, LENGTHS)
    loss, dx = expected(x, *arguments)
    found = with_gradient(functional.ctc_loss_with_logits, x, *arguments)
    torch.testing.assert_close(found, (loss.to(x), dx.to(x)))
    with torch.autocast(WHERE.type, dtype):
        torch.testing.assert_close(functional.ctc_loss_with_logits(x, *arguments), loss.to(WHERE, torch.float32))


@pytest.mark.parametrize("family", ["direct", "composed"])
@pytest.mark.parametrize(
    ("targets", "frames", "lengths", "refused"),
    [
        ([[1, 2], [1, 5], [1, 2], [1, 2], [-1, 1], [1, 9]], [2**40, 4, -1, 4, 4, 4], [1, 2, 1, 3, 1, 1], range(5)),
        ([1, 2, 3], [4, 4, 4, 4], [-2, 2, 2**62, 1], (0, 2, 3)),
    ],
    ids=["padded", "concatenated"],
)
def test_lengths_and_labels_that_the_host_never_saw_give_nan_for_their_sample(
    family, targets, frames, lengths, refused
):
    inputs = on_device(targets, frames, lengths)
    x, found = logits(4, len(frames), 5, dtype=torch.float32).detach(), []
    for direction, dloss in (("fwd", ()), ("bwd", (x.new_ones(len(frames)),))):
        shape = "x".join(map(str, inputs[0].shape))
        problem = parse_problem(f"ctc {direction} fp32 x=4x{len(frames)}x5 targets={shape} logits")
        forced = solver(f"ctc.{family}.{direction}")
        solution = Solution(problem, forced, forced.configs(problem, KERNEL_DEVICE)[0])
        found += solution.build(KERNEL_DEVICE)(x, *inputs, *dloss)
    for n in range(len(frames)):
        if n in refused:
            assert found[0][n].isnan()
            assert found[1][:, n].isnan().all()
        else:
            wanted = expected(x[:, n], torch.tensor([1, 2][: lengths[n]]), [4], [lengths[n]], reduction="sum")
            assert_close((found[0][n], found[1][:, n]), [each.float() for each in wanted])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_lengths": [10, 7, 4, 0]}, "input_lengths to have value at most 9"),
        ({"input_lengths": torch.tensor([9, -7, 4, 0])}, "input_lengths to have value at least 0"),
        ({"input_lengths": [9, 7]}, "input_lengths must be of size batch_size"),
        ({"input_lengths": torch.ones(4)}, "input_lengths must be integral"),
        ({"target_lengths": [4, 0, 3, 0]}, "target_lengths to have value at most 3"),
        ({"target_lengths": [3.0, 0, 3, 0]}, "target_lengths must be a tensor or a list"),
        ({"targets": torch.ones(7, dtype=torch.int64)}, "target_lengths add up to 6, but targets has 7"),
        ({"targets": TARGETS + 1}, "targets must hold classes from 0 to 4, but holds 5"),
        ({"targets": TARGETS[:3]}, "targets must be 1-D, or have a row for each of 4 samples"),
        ({"log_probs": torch.ones(9)}, "log_probs must be 2-D"),
        ({"log_probs": torch.ones(9, 4, 0)}, "log_probs tensor must not be empty"),
        ({"log_probs": torch.ones(9, 4, 5).long()}, "log_probs has type torch.int64"),
        ({"blank": 5}, "blank must be in label range"),
        ({"reduction": "max"}, "max is not a valid value for reduction"),
    ],
)
def test_an_error_names_its_argument(changes, message):
    arguments = {"log_probs": logits(), "targets": TARGETS, "input_lengths": FRAMES, "target_lengths": LENGTHS}
    with pytest.raises((UsageError, TypeError), match=re.escape(message)):
        functional.ctc_loss(**arguments | changes)


@pytest.mark.parametrize("classes", [5, 600], ids=["kept", "recomputed"])
def test_the_gradient_repeats_and_has_no_derivative(classes):
    x, arguments = logits(9, 4, classes), (TARGETS, FRAMES, LENGTHS)
    loss = functional.ctc_loss_with_logits(x, *arguments)
    (first,), (dx,) = (torch.autograd.grad(loss, x, create_graph=True) for _ in range(2))
    assert torch.equal(first, dx)
    assert_close((loss, dx), expected(x, *arguments))
    with pytest.raises(UsageError, match="not implemented"):
        dx.sum().backward()


def test_with_the_vendor_the_cpu_leaves_the_call_to_pytorch():
    x = logits(dtype=torch.bfloat16).cpu()
    with solvent.options(vendor=True):
        found = with_gradient(functional.ctc_loss_with_logits, x, TARGETS, FRAMES, LENGTHS)
    assert "Solvent" not in found[0].grad_fn.name()
    torch.testing.assert_close(found, [each.to(x) for each in expected(x, TARGETS, FRAMES, LENGTHS)])


def test_export_keeps_the_frames_and_the_batch_dynamic():
    class Loss(torch.nn.Module):
        def forward(self, x, *arguments):
            return functional.ctc_loss_with_logits(x, *arguments)

    x, arguments, free = logits(), on_device(TARGETS, FRAMES, LENGTHS), torch.export.Dim.DYNAMIC
    shapes = {0: free, 1: free}, ({0: free},) * 3
    module = torch.export.export(Loss(), (x, *arguments), dynamic_shapes=shapes).module()
    x, arguments = logits(12, 3, 5), [each[:3] for each in arguments]
    assert_close(with_gradient(module, x, *arguments), expected(x, TARGETS[:3], FRAMES[:3], LENGTHS[:3]))


@pytest.mark.parametrize(
    "rest", ["x=3000x8x32 targets=8x600", "x=800x512x29 targets=76800", "x=80x256x97 targets=256x25"]
)
@pytest.mark.parametrize("direction", ["fwd", "both"])
def test_a_gpu_chooses_the_kernels_whatever_their_workspace(direction, rest):
    problem = parse_problem(f"ctc {direction} fp32 {rest} logits")
    best = Ranker(problem, H100, resolved(Options())).ranking()[0].solution
    assert (best.solver.family, best.config) == ("direct", best.solver.configs(problem, H100)[0])


@pytest.mark.parametrize("segments", [1, 3])
def test_passes_in_turn_and_side_by_side(segments):
    problem = parse_problem("ctc both fp32 x=21x2x5 targets=2x9 logits")
    assert_right([Solution(problem, solver("ctc.direct.both"), Recurrence(4, 1, 2, segments))], KERNEL_DEVICE)


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu_and_a_graph_follows_new_lengths():
    x, arguments = logits(dtype=torch.float32), on_device(TARGETS, FRAMES, LENGTHS)
    calls = [arguments, (arguments[0], FRAMES, LENGTHS)]

    def run():
        return [with_upstream(functional.ctc_loss_with_logits(x, *each)) for each in calls]

    def with_upstream(loss):
        return loss.detach(), torch.autograd.grad(loss, x)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            found = run()
        arguments[1][0] = 6
        graph.replay()
        wanted = [expected(x, TARGETS, frames, LENGTHS) for frames in ([6, *FRAMES[1:]], FRAMES)]
        assert_close(found, [[each.float() for each in pair] for pair in wanted])


@pytest.mark.gpu
def test_a_target_with_more_labels_than_lanes():
    x, targets = logits(2500, 2, 29, dtype=torch.float32), torch.arange(2400).view(2, -1) * 7 // 3 % 28 + 1
    found = with_gradient(functional.ctc_loss_with_logits, x, targets, [2500, 2301], [1200, 1024], reduction="sum")
    wanted = expected(x, targets, [2500, 2301], [1200, 1024], reduction="sum")
    assert_close(found, [each.float() for each in wanted], rtol=1e-5, atol=5e-5)


@pytest.mark.gpu
def test_more_than_2_to_the_31_scores():
    x = torch.randn(70, 1024, 30000, device=WHERE, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(1, 30000, (1024, 9), device=WHERE)
    loss = functional.ctc_loss_with_logits(x, targets, [70] * 1024, [9] * 1024, reduction="none")
    (dx,) = torch.autograd.grad(loss.sum(), x)
    wanted = expected(x[:, -1], targets[-1], [70], [9], reduction="sum")
    assert_close((loss[-1], dx[:, -1]), [each.bfloat16() for each in wanted])
