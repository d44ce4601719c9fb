"""`ctc_loss` with PyTorch's signature, and its form that includes the `log_softmax`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from solvent.core.calls import is_differentiating, is_traced
from solvent.core.dlpack import imported
from solvent.core.options import Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, check_tensors, integer
from solvent.framework.dispatch import call, in_graph, may_go_to_pytorch
from solvent.ops.ctc.arguments import Lengths, check_labels, check_lengths, read_lengths, sent, sent_lengths
from solvent.ops.ctc.autograd import CtcLoss
from solvent.ops.ctc.problem import BOTH, FORWARD, INDEX_TYPES, REDUCTIONS, CtcProblem
from solvent.runtime.dtypes import acc_dtype
from solvent.runtime.precision import wants_determinism
from solvent.runtime.torch_internals import is_any_autocast_enabled

_LENGTH_STEP, _MAX_KEPT_CLASSES = 16, 512


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """As `torch.nn.functional.ctc_loss`, whose gradient assumes that `log_probs` come from a `log_softmax`.

    Lengths and labels on the GPU are not read by the host. A sample whose own do not fit their tensors gets NaN.
    """
    return loss_of(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity, False)


def ctc_loss_with_logits(
    logits: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`ctc_loss(logits.log_softmax(-1), ...)`, which stores neither the log-probabilities nor their gradient."""
    return loss_of(logits, targets, input_lengths, target_lengths, blank, reduction, zero_infinity, True)


def loss_of(
    x: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    logits: bool,
    fp32_loss: bool = False,
) -> Tensor:
    """Either function. With `fp32_loss`, 16-bit input counts as cast to fp32, as it does under autocast."""
    if is_dynamo_compiling():
        plain = blank, reduction, zero_infinity, logits, fp32_loss
        return in_graph((loss_of,), x, targets, input_lengths, target_lengths, *plain)  # type: ignore[no-any-return]
    x, targets = imported(x), imported(targets)
    _check_ranks("logits" if logits else "log_probs", x, targets)
    is_batched = x.dim() == 3
    x = x if is_batched else x[:, None]
    frames, batch, classes = x.shape
    input_lengths = read_lengths("input_lengths", input_lengths, batch)
    target_lengths = read_lengths("target_lengths", target_lengths, batch)
    check_lengths(frames, targets.shape, input_lengths, target_lengths)
    targets, longest = targets if targets.dtype in INDEX_TYPES else targets.long(), 0
    if not isinstance(target_lengths, Tensor):
        longest = max(target_lengths) | (_LENGTH_STEP - 1)  # so that most batches are the same problem
        if targets.is_cpu and not is_traced():
            check_labels(targets, target_lengths, classes)
    fp32_loss = fp32_loss or (is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type))
    direction = BOTH if keeps_gradient(classes) and is_differentiating(x) else FORWARD
    if direction == FORWARD and is_differentiating(x):  # PyTorch saves copies too, so a model may change its lengths
        input_lengths, target_lengths = (
            each.clone() if isinstance(each, Tensor) else each for each in (input_lengths, target_lengths)
        )
    tensors = x, sent(targets, x), *sent_lengths(input_lengths, target_lengths, x)
    found = call(_resolve, tensors, (direction, longest, blank, reduction, logits, bool(zero_infinity), fp32_loss))
    loss: Tensor = found[0] if type(found) is tuple else found
    return loss if is_batched or reduction != "none" else loss.squeeze(0)


def keeps_gradient(classes: int) -> bool:
    """Whether a call computes its gradient at once, and saves only that.

    Scaling it in the backward pass is then one more pass over it. With many classes, that takes longer than running
    half of each recurrence again.
    """
    return classes <= _MAX_KEPT_CLASSES


def _check_ranks(name: str, x: Any, targets: Any) -> None:
    for each, tensor in ((name, x), ("targets", targets)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{each} must be a tensor, not {type(tensor).__name__}")
    if x.dim() not in (2, 3):
        raise UsageError(f"{name} must be 2-D (unbatched) or 3-D (frames, batch, classes), but is {x.dim()}-D")
    if not x.numel():
        raise UsageError(f"{name} tensor must not be empty")
    batch = x.shape[1] if x.dim() == 3 else 1
    if targets.dim() not in (1, 2) or (targets.dim() == 2 and targets.shape[0] != batch):
        raise UsageError(f"targets must be 1-D, or have a row for each of {batch} samples, not {list(targets.shape)}")


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    (x, targets, *lengths), (direction, longest, blank, reduction, logits, zero_infinity, fp32_loss) = (
        tensors,
        arguments,
    )
    name = "logits" if logits else "log_probs"
    check_floats({name: x})
    check_tensors({name: x, "targets": targets, "input_lengths": lengths[0], "target_lengths": lengths[1]})
    if reduction not in REDUCTIONS:
        raise UsageError(f"{reduction} is not a valid value for reduction, which is one of {', '.join(REDUCTIONS)}")
    if lengths[0].dtype != lengths[1].dtype or lengths[0].dtype not in INDEX_TYPES:
        return lambda x, targets, a, b: call(_resolve, (x, targets, a.long(), b.long()), arguments), True
    shape = tuple(targets.shape) if targets.numel() else (1,)
    plain = integer(blank, "blank"), reduction, logits, zero_infinity, fp32_loss, targets.dtype, lengths[0].dtype
    problem = CtcProblem(direction, TensorSpec.of(x), shape, longest, *plain, wants_determinism())
    if x.is_meta:
        loss = problem.outputs[0]
        return lambda x, *_: x.sum((0, 2) if loss.shape else None, dtype=loss.dtype), True
    if may_go_to_pytorch("ctc", x.device, settings):
        return functools.partial(_in_pytorch, problem), True
    if not targets.numel():  # one label that is no class, so that a length above 0 still does not fit
        return lambda x, targets, *rest: call(_resolve, (x, targets.new_full(shape, -1), *rest), arguments), True
    return CtcLoss(problem, tensors, settings).resolved()


def _in_pytorch(
    problem: CtcProblem, x: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    x = x.to(acc_dtype(x.dtype))
    arguments = targets, input_lengths, target_lengths, problem.blank, problem.reduction, problem.zero_infinity
    return F.ctc_loss(x.log_softmax(2) if problem.logits else x, *arguments).to(problem.outputs[0].dtype)
