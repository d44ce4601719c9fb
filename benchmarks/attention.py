"""Times attention beside the fastest of PyTorch's backends, with the vendor off and both sides in a CUDA graph.

    python benchmarks/attention.py [--type bf16] [--cases NAME ...]

`train` is forward and backward. "repeatable" is PyTorch with `use_deterministic_algorithms`, which Solvent always is.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import statistics
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from sequences import TYPES, Call, microseconds, replayed
from torch.nn.attention import SDPBackend, sdpa_kernel

import solvent

BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
_REPEATS, _CALLS_IN_A_GRAPH, _VENDOR_DEPTH = 5, 4, 256


class Case(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    causal: bool = False


CASES = {
    "vit": Case(128, 12, 197, 197, 64),
    "sd_40": Case(8, 8, 4096, 4096, 40),
    "sd_cross": Case(8, 8, 4096, 77, 40),
    "sd_160": Case(8, 8, 256, 256, 160),
    "whisper": Case(16, 20, 1500, 1500, 64),
    "dit": Case(1, 24, 4608, 4608, 128),
    "causal": Case(4, 32, 4096, 4096, 128, causal=True),
    "ddpm": Case(64, 1, 256, 256, 256),
    "video_vae": Case(3, 1, 6240, 6240, 384),
    "image_vae": Case(1, 1, 16384, 16384, 512),
}


def call_of(attend: Callable[..., object], case: Case, dtype: torch.dtype, trains: bool) -> Call:
    lengths = case.queries, case.keys, case.keys, case.queries
    *inputs, dy = (torch.randn(case.batch, case.heads, n, case.depth, device="cuda").to(dtype) for n in lengths)

    def call() -> object:
        leaves = [each.detach().requires_grad_(trains) for each in inputs]
        y = attend(*leaves, is_causal=case.causal)
        return torch.autograd.grad(y, leaves, dy) if trains else y  # type: ignore[arg-type]

    return call


def in_a_graph(call: Call) -> float:
    """Microseconds. Several calls share a graph, as a short one takes less than a replay does on the host."""
    call()
    return microseconds(replayed(lambda: [call() for _ in range(_CALLS_IN_A_GRAPH)]), _REPEATS) / _CALLS_IN_A_GRAPH


def best_of_pytorch(case: Case, dtype: torch.dtype, trains: bool, is_repeatable: bool = False) -> float:
    times, call = [math.inf], call_of(torch.nn.functional.scaled_dot_product_attention, case, dtype, trains)
    torch.use_deterministic_algorithms(is_repeatable)
    for backend in BACKENDS:
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
            times.append(in_a_graph(call))  # a backend that does not take the case raises
    torch.use_deterministic_algorithms(False)
    return min(times)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--type", choices=TYPES, default="bf16")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Microseconds, Solvent's / PyTorch's.")
    dtype, ratios = TYPES[arguments.type], dict[str, list[float]]()
    with solvent.options(vendor=False), torch.cuda.stream(torch.cuda.Stream()):  # the default cannot be captured
        for name in arguments.cases:
            case, columns = CASES[name], []
            for mode in ("infer", "train"):
                ours = in_a_graph(
                    call_of(solvent.functional.scaled_dot_product_attention, case, dtype, mode == "train")
                )
                theirs = best_of_pytorch(case, dtype, mode == "train")
                columns.append(f"{mode} {ours:7.1f} /{theirs:8.1f} ({theirs / ours:5.2f}x)")
                ratios.setdefault(f"{mode}, {'wide' if case.depth > _VENDOR_DEPTH else 'common'} heads", []).append(
                    theirs / ours
                )
            columns.append(f"repeatable {best_of_pytorch(case, dtype, True, True):8.1f}")
            fp8 = in_a_graph(call_of(solvent.functional.fp8_attention, case, torch.float8_e4m3fn, False))
            print(f"{name:10}", *columns, f"fp8 {fp8:7.1f}", flush=True)
    for group, found in ratios.items():
        print(f"{group}: geometric mean {statistics.geometric_mean(found):.2f}x, worst {min(found):.2f}x")


if __name__ == "__main__":
    main()
