"""Routes single calls of PyTorch's functions to Solvent, with a fallback for the calls that it does not support."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from solvent import functional
from solvent.core.calls import CALLS
from solvent.core.db import shipped
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.options import CURRENT, Options, resolved
from solvent.errors import UsageError
from solvent.framework.dispatch import dispatch, goes_to_pytorch, may_go_to_pytorch
from solvent.framework.fusion_patterns import Kind
from solvent.ops.conv.arguments import geometry, wants_channels_last
from solvent.ops.conv.autograd import ConvLayer
from solvent.ops.conv.problem import BACKWARD_DATA, FORWARD, ConvProblem
from solvent.ops.conv.solvers.vendor import wgrad_may_crash
from solvent.pytorch.passes.effects import arguments_of, example
from solvent.runtime.device import describe
from solvent.runtime.torch_internals import TRACED_AS, no_autocast

REFUSALS = (UsageError, TypeError)
"""The errors by which Solvent refuses a call before it changes anything. PyTorch then runs it, or raises its own."""
_RANKS = (1, 2, 3)
CONVOLUTIONS = {
    getattr(F, f"conv{'_transpose' * transposed}{rank}d"): (rank, transposed)
    for rank in _RANKS
    for transposed in (False, True)
}
RECURRENT = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
_POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in _RANKS]
_NORMS = ("batch_norm", "layer_norm", "rms_norm", "group_norm", "instance_norm", "local_response_norm")


def note_refusal(error: Exception | str) -> None:
    resolved(CURRENT.get())  # a mistake in a variable must raise, and not count as a refusal
    if dry_run := DRY_RUN.get():
        dry_run.note_refusal(str(error))


def _constant(answer: bool, cacheable: bool = True) -> tuple[Callable[..., bool], bool]:
    return lambda *_: answer, cacheable


def _resolve_convolution(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> Any:
    x, w = tensors
    if not may_go_to_pytorch("conv", x.device, settings):
        return _constant(False)
    shapes = geometry(tuple(x.shape), tuple(w.shape), None, *arguments)
    if x.dtype != w.dtype or not x.is_floating_point() or not x.numel() * w.numel():
        return _constant(True)
    if x.dtype.itemsize == 2:  # oneDNN gets some such layers wrong, so each direction goes through its solver
        return _constant(False)
    layer = ConvLayer(shapes, wants_channels_last(x, w, shapes), settings)
    problem = layer.problem(BACKWARD_DATA if shapes.transposed else FORWARD, tensors)
    if isinstance(problem, ConvProblem) and wgrad_may_crash(problem, describe(x.device)):
        return _constant(False)
    return _constant(goes_to_pytorch(problem, x.device, settings), not DRY_RUN.get())


def goes_to_vendor(x: Any, weight: Any, layer: tuple[Any, ...]) -> bool:
    """Whether PyTorch's own operator would run this convolution on the CPU."""
    if not (type(x) is Tensor and x.is_cpu and type(weight) in (Tensor, torch.nn.Parameter)):
        return False
    if torch.is_autocast_enabled("cpu"):  # which makes another problem of it
        return False
    try:
        return dispatch(_resolve_convolution, (x, weight), layer, CURRENT.get())  # type: ignore[no-any-return]
    except REFUSALS:
        return False


def cpu_gains_from_graphs() -> bool:
    """Whether to capture graphs on the CPU: it has no fused kernels, so only if a setting wants Solvent everywhere."""
    key = cpu_gains_from_graphs, (), (settings := CURRENT.get())
    if (found := CALLS.get(key)) is None:
        found = not all(
            may_go_to_pytorch(name, torch.device("cpu"), settings) for name in ("batch_norm", "norm", "pool")
        )
        CALLS.put(key, found)
    return found


def convolution_layer(transposed: bool) -> Callable[..., tuple[Any, ...]]:
    """A function that turns the arguments of PyTorch's convolution into those of `convolution`."""

    def plain(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> tuple[Any, ...]:
        return input, weight, bias, stride, padding, dilation, False, 0, groups

    def inverse(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> tuple[Any, ...]:
        return input, weight, bias, stride, padding, dilation, True, output_padding, groups

    return inverse if transposed else plain


def _convolution(theirs: Callable[..., Tensor], transposed: bool) -> Callable[..., Tensor]:
    ours, layer_of = getattr(functional, theirs.__name__), convolution_layer(transposed)

    def convolve(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x, w, _, *layer = layer_of(input, *args, **kwargs)
        if goes_to_vendor(x, w, tuple(layer)):  # PyTorch's autograd is quicker than ours
            return theirs(input, *args, **kwargs)
        return ours(input, *args, **kwargs)  # type: ignore[no-any-return]

    return convolve


def _contiguous_on_gpu(ours: Callable[..., Any]) -> Callable[..., Any]:
    """On a GPU, PyTorch's version of the function drops channels last, and a model may go on with `view`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        y = ours(*args, **kwargs)
        return y.contiguous() if isinstance(y, Tensor) and y.is_cuda else y

    return run


def _only_contiguous(ours: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not input.is_contiguous():
            raise UsageError("PyTorch's result may keep this input's layout, which Solvent's would not")
        return ours(input, *args, **kwargs)

    return run


def _instance_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch saves a contiguous copy of any other input, which may therefore change before the backward pass."""
    return functional.instance_norm(input.contiguous(), *args, **kwargs)


def _with_fallback(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.get("input")
        try:
            if isinstance(x, Tensor) and (x.is_cuda or x.is_cpu):
                return ours(*args, **kwargs)
            note_refusal("Solvent runs on the CPU and on CUDA and ROCm devices")
        except REFUSALS as error:
            note_refusal(error)
        return theirs(*args, **kwargs)

    routed.__name__ = theirs.__name__
    return routed


def _targets() -> dict[Any, Callable[..., Any]]:
    names = *_POOLS, *_NORMS, "fold", "unfold", "interpolate"
    found = {getattr(F, name): getattr(functional, name) for name in names}
    found |= {function: getattr(functional, function.__name__) for function in RECURRENT}
    found[F.instance_norm] = _instance_norm
    for function in (F.group_norm, F.adaptive_avg_pool3d, F.adaptive_max_pool3d):
        found[function] = _contiguous_on_gpu(found[function])
    for name in ("rms_norm", *(name for name in _POOLS if "1d" in name)):
        found[getattr(F, name)] = _only_contiguous(getattr(functional, name))
    found[torch.rms_norm] = found[F.rms_norm]  # which Dynamo records for it
    for name in (name for name in _POOLS if "max" in name):
        found[getattr(F, f"{name}_with_indices")] = _with_indices(found[getattr(F, name)], 2 if "ada" in name else 6)
    return found


def _with_indices(pool: Callable[..., Any], count: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: pool(*args[:count], **kwargs | {"return_indices": True})


ROUTES = {
    theirs: _with_fallback(theirs, ours)
    for theirs, ours in {
        **_targets(),
        **{function: _convolution(function, transposed) for function, (_, transposed) in CONVOLUTIONS.items()},
    }.items()
}
_BEFORE_INDUCTOR = {*CONVOLUTIONS, *RECURRENT, F.fold, F.unfold, F.max_pool2d, F.max_pool3d}
"""The functions that the backend routes. Inductor fuses the others with their neighbours, which routing prevents."""


def ctc_loss(log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Replaces PyTorch's function while Dynamo traces, since the size of what that saves depends on the lengths."""
    is_plain = not hasattr(log_probs, "__tensor_flatten__")
    is_ours = is_plain and (log_probs.is_cuda or (log_probs.is_cpu and cpu_gains_from_graphs()))
    function: Callable[..., Tensor] = functional.ctc_loss if is_ours else F.ctc_loss
    return function(log_probs, *args, **kwargs)


TRACED_AS[F.ctc_loss] = ctc_loss


def interpolation_of(node: Node, function: Callable[..., Tensor] = ROUTES[F.interpolate]) -> Callable[..., Tensor]:
    """What runs a call of `interpolate`, with the result's type that the graph expects, which autocast may not give."""

    def interpolate(*args: Any, **kwargs: Any) -> Tensor:
        with no_autocast():
            return function(*args, **kwargs)

    return interpolate if example(node).dtype == example(arguments_of(node)["input"]).dtype else function


def _beats_inductor(interpolation: Node) -> bool:
    """Inductor's gradient scatters with atomics. Its forward pass wins only where it is fused with a user."""
    y, users = example(interpolation), (user for user in interpolation.users if user.op != "output")
    is_timed = y.is_cpu or (y.is_cuda and shipped.covers(describe(y.device)))
    is_pool = arguments_of(interpolation)["mode"] == "area"
    return is_timed and not is_pool and (y.requires_grad or all(Kind.CONVOLUTION in user.kwargs for user in users))


def route(graph: Graph, for_inductor: bool) -> None:
    """Sends the calls that no pattern has taken to Solvent."""
    for node in graph.nodes:
        if node.target is F.interpolate:
            is_ours = not for_inductor or _beats_inductor(node)
            node.target = interpolation_of(node) if is_ours else interpolation_of(node, F.interpolate)
        elif node.target in (_BEFORE_INDUCTOR if for_inductor else ROUTES):
            node.target = ROUTES[node.target]
