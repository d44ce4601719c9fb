"""Times whole calls of `solvent.functional` on the CPU, with default settings, beside PyTorch's.

Run `python benchmarks/cpu_default.py [NAME]`. A step is a forward and a backward pass.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from solvent import functional as S

_ROUNDS = 20
_TYPES = torch.float32, torch.bfloat16
_IMAGE, _TOKENS, _VAE = (8, 64, 56, 56), (8, 197, 768), (1, 256, 128, 128)
_RUNNING = {dtype: (torch.zeros(64, dtype=dtype), torch.ones(64, dtype=dtype)) for dtype in _TYPES}
_CALLS: dict[str, tuple[Any, ...]] = {
    "max_pool2d": (lambda M, x: M.max_pool2d(x, 3, 2, 1), (8, 64, 112, 112)),
    "avg_pool2d": (lambda M, x: M.avg_pool2d(x, 2), _IMAGE),
    "adaptive_avg_pool2d": (lambda M, x: M.adaptive_avg_pool2d(x, 6), _IMAGE),
    "global pooling": (lambda M, x: M.adaptive_avg_pool2d(x, 1), (32, 2048, 7, 7)),
    "relu": (lambda M, x: M.relu(x), _IMAGE),
    "gelu": (lambda M, x: M.gelu(x), _TOKENS),
    "silu": (lambda M, x: M.silu(x), _VAE),
    "prelu": (lambda M, x, w: M.prelu(x, w), _IMAGE, (64,)),
    "softmax": (lambda M, x: M.softmax(x, -1), (96, 197, 197)),
    "log_softmax": (lambda M, x: M.log_softmax(x, 1), _IMAGE),
    "batch_norm": (lambda M, x, w, b: M.batch_norm(x, *_RUNNING[x.dtype], w, b, True), _IMAGE, (64,), (64,)),
    "batch_norm, large": (
        lambda M, x, w, b: M.batch_norm(x, *_RUNNING[x.dtype], w, b, True),
        (32, 64, 56, 56),
        (64,),
        (64,),
    ),
    "batch_norm, frozen": (lambda M, x, w, b: M.batch_norm(x, *_RUNNING[x.dtype], w, b), _IMAGE, (64,), (64,)),
    "layer_norm": (lambda M, x, w, b: M.layer_norm(x, (768,), w, b), _TOKENS, (768,), (768,)),
    "rms_norm": (lambda M, x, w: M.rms_norm(x, (768,), w), _TOKENS, (768,)),
    "group_norm": (lambda M, x, w, b: M.group_norm(x, 32, w, b), _VAE, (256,), (256,)),
    "group_norm + silu": (
        lambda M, x, w, b: S.group_norm_activation(x, 32, w, b) if M is S else F.silu(F.group_norm(x, 32, w, b)),
        *(_VAE, (256,), (256,)),
    ),
    "instance_norm": (lambda M, x, w, b: M.instance_norm(x, weight=w, bias=b), _IMAGE, (64,), (64,)),
    "local_response_norm": (lambda M, x: M.local_response_norm(x, 5), (8, 96, 55, 55)),
    "dropout": (lambda M, x: M.dropout(x, 0.1), _TOKENS),
    "sum": (lambda M, x: (S if M is S else torch).sum(x, (0, 1)), (8, 197, 3072)),
    "mean": (lambda M, x: (S if M is S else torch).mean(x, 1), (32, 197, 768)),
    "max": (lambda M, x: (S if M is S else torch).max(x, 1)[0], _IMAGE),
    "amax": (lambda M, x: (S if M is S else torch).amax(x, (2, 3)), _IMAGE),
    "vector_norm": (lambda M, x: (S if M is S else torch.linalg).vector_norm(x, 2, (2, 3)), _IMAGE),
    "add": (lambda M, x, y: (S if M is S else torch).add(x, y), _IMAGE, _IMAGE),
    "mul": (lambda M, x, y: (S if M is S else torch).mul(x, y), _IMAGE, (1, 64, 1, 1)),
}


def _speed(call: Callable[..., torch.Tensor], tensors: list[torch.Tensor], is_step: bool) -> float:
    """PyTorch's time over Solvent's. The median over pairs of calls, as a shared machine's speed drifts."""
    tensors = [tensor.detach().requires_grad_(is_step) for tensor in tensors]
    gradient, seconds = torch.randn_like(call(F, *tensors)), {S: [], F: []}
    for module in [S, F, F, S] * _ROUNDS:
        start = time.perf_counter()
        y = call(module, *tensors)
        if is_step:
            torch.autograd.grad(y, tensors, gradient)
        del y
        seconds[module].append(time.perf_counter() - start)
    return statistics.median(theirs / ours for ours, theirs in zip(seconds[S], seconds[F], strict=True))


def main() -> None:
    speeds = []
    print(f"{'':45}forward   step")
    for (name, (call, *shapes)), dtype in itertools.product(_CALLS.items(), _TYPES):
        layouts = (torch.contiguous_format, torch.channels_last)[: 1 + (len(shapes[0]) == 4)]
        is_missing = name == "local_response_norm" and dtype == torch.bfloat16  # in PyTorch
        for layout in layouts if all(word in name for word in sys.argv[1:]) and not is_missing else ():
            tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
            tensors = [t.contiguous(memory_format=layout) if t.dim() == 4 else t for t in tensors]
            speeds += [_speed(call, tensors, is_step) for is_step in (False, True)]
            label = "channels last" * (layout is torch.channels_last)
            print(f"{name:21}{str(dtype)[6:]:10}{label:14}{speeds[-2]:6.2f}x{speeds[-1]:6.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speeds):.2f}x, least {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
