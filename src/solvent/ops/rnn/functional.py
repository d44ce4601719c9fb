"""`lstm`, `gru`, `rnn_tanh` and `rnn_relu`, with the signatures of PyTorch's functions of those names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from solvent.core.calls import eager, is_traced
from solvent.core.dispatch.selection import DRY_RUN
from solvent.core.dlpack import imported
from solvent.core.options import CURRENT, Options
from solvent.core.tensor_spec import TensorSpec
from solvent.errors import UsageError
from solvent.framework.arguments import check_floats, has_no_work, integer, real
from solvent.framework.autocast import autocast, autocast_type
from solvent.framework.dispatch import allows_whole_calls, call, dispatch, in_graph, kernels_lead
from solvent.ops.dropout.functional import dropout
from solvent.ops.rnn.autograd import Layer
from solvent.ops.rnn.packing import checked_batch, offsets_of
from solvent.ops.rnn.problem import FORWARD, GATES, PARAMETERS, RnnProblem
from solvent.runtime.precision import recurrent_tf32, wants_determinism
from solvent.runtime.torch_internals import is_any_autocast_enabled, is_cudnn_enabled, is_mkldnn_enabled

Results = tuple[Tensor, ...]
_SHARED = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_PADDED, _PACKED = ("input", *_SHARED, "batch_first"), ("data", "batch_sizes", *_SHARED)
_IN_PYTORCH: dict[str, Any] = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}


def lstm(*args: Any, **kwargs: Any) -> Results:
    """As `torch.lstm`, in either of its forms. It returns the output, `h_n` and `c_n`.

    - `lstm(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)`
    - `lstm(data, batch_sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)`

    `hx` is the pair `(h_0, c_0)`, or None for zeros. An input may lack its batch dimension, and then so do the states.
    """
    return _recurrent("lstm", _named("lstm", args, kwargs))


def gru(*args: Any, **kwargs: Any) -> Results:
    """As `torch.gru`. It takes the arguments of `lstm`, with `h_0` alone as `hx`, and returns the output and `h_n`."""
    return _recurrent("gru", _named("gru", args, kwargs))


def rnn_tanh(*args: Any, **kwargs: Any) -> Results:
    """As `torch.rnn_tanh`, with the arguments and results of `gru`."""
    return _recurrent("tanh", _named("rnn_tanh", args, kwargs))


def rnn_relu(*args: Any, **kwargs: Any) -> Results:
    """As `torch.rnn_relu`, with the arguments and results of `gru`."""
    return _recurrent("relu", _named("rnn_relu", args, kwargs))


def _named(function: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name."""
    second = args[1] if len(args) > 1 else None
    is_packed = "batch_sizes" in kwargs or (isinstance(second, Tensor) and not second.is_floating_point())
    names = _PACKED if is_packed or (len(args) > 3 and isinstance(args[3], list | tuple)) else _PADDED
    if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
        raise TypeError(f"{function}() takes ({', '.join(_PADDED)}) or ({', '.join(_PACKED)})")
    return {**dict(zip(names, args, strict=False)), **kwargs}


class _Stack(NamedTuple):
    """A call's plain arguments."""

    cell: str
    has_biases: bool
    num_layers: int
    bidirectional: bool
    batch_first: bool
    packed_batch: int
    tf32: bool
    mixes_types: bool = False
    """Whether autocast is on, and left to PyTorch's function."""


def _recurrent(cell: str, given: dict[str, Any]) -> Results:
    if is_dynamo_compiling():  # a packed problem's sizes are the values of a tensor, which a graph does not know
        return eager(_recurrent, cell, given) if "data" in given else in_graph((_recurrent,), cell, given)  # type: ignore[no-any-return]
    x, hx, params = imported(given["data" if "data" in given else "input"]), given["hx"], given["params"]
    if cell == "lstm" and hx is not None and (not isinstance(hx, list | tuple) or len(hx) != 2):
        raise UsageError("lstm expects two hidden states: hx must be the pair (h_0, c_0)")
    if not isinstance(params, list | tuple):
        raise TypeError(f"params must be a list of tensors, not {type(params).__name__}")
    if not 0 <= (p := real(given["dropout"], "dropout")) <= 1:
        raise UsageError(f"dropout probability has to be between 0 and 1, but got {p}")
    batch_sizes, batch = given.get("batch_sizes"), 0
    if (is_autocast := is_any_autocast_enabled()) or "data" in given:
        check_floats({"data" if "data" in given else "input": x})
    if "data" in given:
        batch = checked_batch(batch_sizes, x)
    tensors = x, batch_sizes, *(hx if cell == "lstm" and hx is not None else (hx, None)), *params
    flags = (bool(given.get(name)) for name in ("bidirectional", "batch_first"))
    stack = cell, bool(given["has_biases"]), integer(given["num_layers"], "num_layers"), *flags, batch
    run = _under_autocast if is_autocast else _call
    return run(tensors, (*stack, recurrent_tf32()), p if given["train"] else 0.0)


def _call(tensors: Sequence[Any], arguments: tuple[Any, ...], p: float) -> Results:
    return call(_resolve, tensors, arguments, p)  # type: ignore[no-any-return]


def _under_autocast(tensors: Sequence[Any], arguments: tuple[Any, ...], p: float) -> Results:
    stack, (x, _, h, c, *params) = _Stack(*arguments), tensors
    projects = "w_hr" in _parameter_names(stack, len(params))
    if not is_traced() and _is_left_to_pytorch(stack, x.device, _autocast_type(x), projects, CURRENT.get()):
        return _call(tensors, tuple(stack._replace(mixes_types=True)), p)  # a cast would undo cuDNN's flat weights
    cast = [each.to(_autocast_type(each)) if isinstance(each, Tensor) else autocast(each) for each in tensors]
    results = _call(cast, arguments, p)
    in_onednn = stack.cell == "lstm" and is_mkldnn_enabled() and not (projects or stack.packed_batch)
    if not x.is_cpu or in_onednn or stack.cell not in ("lstm", "gru"):
        return results
    # There PyTorch narrows only the GEMMs, so whatever follows from the carried state without one keeps its type.
    carried = c if stack.cell == "lstm" else h
    dtype = torch.promote_types(results[0].dtype, (x if carried is None else imported(carried)).dtype)
    return *results[: 2 * projects], *[each.to(dtype) for each in results[2 * projects :]]


def _autocast_type(tensor: Tensor) -> torch.dtype:
    """On a GPU, PyTorch runs its recurrent layers in fp16 whichever type autocast has."""
    is_narrowed = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_narrowed and tensor.is_cuda and is_cudnn_enabled() and torch.is_autocast_enabled("cuda"):
        return torch.float16
    return autocast_type(tensor)


def _is_left_to_pytorch(
    stack: _Stack, device: torch.device, dtype: torch.dtype, projects: bool, settings: Options
) -> bool:
    """Solvent is known to win only on tensor cores, without a projection, and on a GPU with shipped records.

    A recorded graph keeps Solvent's operator, since PyTorch's would be unrolled there for one length.
    """
    on_tensor_cores = dtype.itemsize == 2 or (dtype == torch.float32 and stack.tf32)
    if (on_tensor_cores and not projects and kernels_lead(device)) or (is_traced() and not DRY_RUN.get()):
        return False
    return allows_whole_calls("rnn", settings)


def _parameter_names(stack: _Stack, count: int) -> list[str]:
    """The names of one side's parameters in one layer. Their number tells whether an LSTM has a projection."""
    names, groups = list(PARAMETERS[: 2 + 2 * stack.has_biases]), stack.num_layers * (1 + stack.bidirectional)
    if stack.num_layers < 1:
        raise UsageError(f"num_layers must be greater than zero, not {stack.num_layers}")
    if stack.cell == "lstm" and count == groups * (len(names) + 1):
        return [*names, "w_hr"]
    if count != groups * len(names):
        raise UsageError(
            f"got an incorrect number of RNN parameters: params must hold {', '.join(names)} for each layer and "
            f"direction, which is {groups * len(names)} tensors, not {count}"
        )
    return names


def _check_shapes(stack: _Stack, names: Sequence[str], tensors: Sequence[Any]) -> tuple[int, int]:
    """Checks a call's tensors against the first `w_hh`, and returns the hidden size and that of the state h."""
    x, _, h, c, *params = tensors
    named = {"h_0" if stack.cell == "lstm" else "hx": h, "c_0": c} | {f"params[{i}]": p for i, p in enumerate(params)}
    check_floats({"input": x} | named, same_type=not stack.mixes_types)
    if any(parameter is None for parameter in params) or (stack.cell == "lstm" and (h is None) != (c is None)):
        raise TypeError("params and hx must hold tensors, not None")
    if x.dim() not in (2, 3):
        raise UsageError(f"Expected input to be 2D or 3D, got {x.dim()}D instead")
    gates, sides, is_batched = len(GATES[stack.cell]), 1 + stack.bidirectional, x.dim() == 3
    if params[1].dim() != 2 or params[0].dim() != 2 or params[1].shape[0] % gates:
        raise UsageError(f"params[0] and params[1] must be matrices, with the rows of {gates} gates")
    hidden, inputs = params[1].shape[0] // gates, params[0].shape[1]
    state = params[1].shape[1] if "w_hr" in names else hidden
    if x.shape[-1] != inputs:
        raise UsageError(f"input.size(-1) must be equal to input_size. Expected {inputs}, got {x.shape[-1]}")
    if x.shape[int(is_batched and stack.batch_first)] == 0:
        raise UsageError("Expected sequence length to be larger than 0 in RNN, but input has no steps")
    batch = [stack.packed_batch] if stack.packed_batch else [x.shape[int(not stack.batch_first)]] if is_batched else []
    shapes, rows = [(stack.num_layers * sides, *batch, size) for size in (state, hidden)], gates * hidden
    for layer in range(stack.num_layers):
        own = {"w_ih": (rows, sides * state if layer else inputs), "w_hh": (rows, state), "w_hr": (state, hidden)}
        shapes += [own.get(name, (rows,)) for name in names] * sides
    for (name, tensor), shape in zip(named.items(), shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise UsageError(f"Expected {name} size {shape}, got {list(tensor.shape)}")
    return hidden, state


def _resolve(tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options) -> tuple[Callable[..., Any], bool]:
    stack, x = _Stack(*arguments), tensors[0]
    names = _parameter_names(stack, len(tensors) - 4)
    hidden, state = _check_shapes(stack, names, tensors)
    sides, is_batched = 1 + stack.bidirectional, x.dim() == 3 or bool(stack.packed_batch)
    count, transposes = 1 + (stack.cell == "lstm"), stack.batch_first and x.dim() == 3
    if stack.mixes_types or _is_left_to_pytorch(stack, x.device, x.dtype, "w_hr" in names, settings):
        layers = _in_dry_run if is_traced() else _in_pytorch
    else:
        layers = _in_pytorch if any(map(has_no_work, (x, *tensors[4:]))) else _in_solvent

    def run(x: Tensor, batch_sizes: Tensor | None, h: Any, c: Any, *rest: Any) -> Results:
        x, states = x.transpose(0, 1) if transposes else x, [h, c][:count]
        if not is_batched:
            x, states = x[:, None], [each if each is None else each[:, None] for each in states]
        if h is None:
            shape = stack.num_layers * sides, stack.packed_batch or x.shape[1]
            zeros = x.new_zeros(*shape, hidden)
            states = [x.new_zeros(*shape, state) if "w_hr" in names else zeros, zeros][:count]
        y, *states = layers(stack, x, batch_sizes, states, rest[:-1], rest[-1], settings)
        found = y.transpose(0, 1) if transposes else y, *states
        return found if is_batched else tuple([each.squeeze(1) for each in found])

    return run, True


def _in_pytorch(
    stack: _Stack, x: Tensor, batch_sizes: Any, states: list[Tensor], params: Results, p: float, settings: Options
) -> Results:
    hx = states if stack.cell == "lstm" else states[0]
    # cuDNN keeps nothing for the backward pass unless it is told to train.
    shared = hx, params, stack.has_biases, stack.num_layers, p, bool(p) or torch.is_grad_enabled(), stack.bidirectional
    arguments = (x, *shared, False) if batch_sizes is None else (x, batch_sizes, *shared)
    return _IN_PYTORCH[stack.cell](*arguments)  # type: ignore[no-any-return]


def _in_dry_run(
    stack: _Stack, x: Tensor, batch_sizes: Any, states: list[Tensor], params: Results, p: float, settings: Options
) -> Results:
    """Gives the shapes and the dependence of `_in_pytorch`, which on fake tensors would go through every step."""
    if dry_run := DRY_RUN.get():
        dry_run.note_refusal("Solvent is not known to be quicker for this recurrent layer")
    total = torch.stack([each.sum() for each in (x, *states, *params)]).sum()
    y = x.new_empty(*x.shape[:-1], (1 + stack.bidirectional) * states[0].shape[2])
    return tuple([each + total for each in (y, *states)])


def _in_solvent(
    stack: _Stack, x: Tensor, batch_sizes: Any, states: list[Tensor], params: Results, p: float, settings: Options
) -> Results:
    sides, count = 1 + stack.bidirectional, len(params) // stack.num_layers
    by_layer = [each.chunk(stack.num_layers) if stack.num_layers > 1 else (each,) for each in states]
    packing, finals = () if batch_sizes is None else (offsets_of(batch_sizes, x),), []
    for layer, initial in enumerate(zip(*by_layer, strict=True)):
        own = params[layer * count : (layer + 1) * count]
        by_kind = [own[kind + side * count // sides] for kind in range(count // sides) for side in range(sides)]
        x = dropout(x, p) if layer and p else x.contiguous()
        tensors = x, *packing, *initial, *by_kind
        # The slice drops `saved`, which inference would otherwise hold while the next layer runs.
        x, *final = dispatch(_resolve_layer, tensors, tuple(stack), settings)[: 1 + len(states)]
        finals.append(final)
    return x, *(map(torch.cat, zip(*finals, strict=True)) if len(finals) > 1 else finals[0])


def _resolve_layer(
    tensors: Sequence[Any], arguments: tuple[Any, ...], settings: Options
) -> tuple[Callable[..., Any], bool]:
    stack, x = _Stack(*arguments), tensors[0]
    states = tensors[1 + bool(stack.packed_batch) :][: 1 + (stack.cell == "lstm")]
    parameters = len(tensors) - 1 - bool(stack.packed_batch) - len(states)
    projects = parameters // (1 + stack.bidirectional) % 2 == 1
    problem = RnnProblem(
        FORWARD,
        TensorSpec.of(x),
        stack.cell,
        hidden=states[-1].shape[2],
        projection=states[0].shape[2] if projects else 0,
        packed_steps=tensors[1].shape[0] - 1 if stack.packed_batch else 0,
        packed_batch=stack.packed_batch,
        bidirectional=stack.bidirectional,
        bias=stack.has_biases,
        tf32=stack.tf32 and x.dtype == torch.float32 and x.is_cuda,
        deterministic=wants_determinism(),
    )
    return Layer(problem, tensors, settings).resolved()
