"""Times a step of AdamW over the parameters of torchvision models, host included.

    python benchmarks/adam.py [MODEL ...]

A time is the median of runs of two steps between two CUDA events, each run begun on an idle GPU. The roofline counts
seven accesses of each element at 3 TB/s.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torchvision

import solvent

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def microseconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(26):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        step()
        step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 500)
    return statistics.median(times[1:])


def replayed(step: Callable[[], Any]) -> Callable[[], Any]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def row(name: str, kind: str) -> str:
    with torch.device("meta"):
        model = torchvision.models.get_model(name)
    params = [torch.randn_like(p, dtype=TYPES[kind], device="cuda").requires_grad_() for p in model.parameters()]
    for param in params:
        param.grad = torch.randn_like(param)
    times = [7 * sum(param.nbytes for param in params) / 3e6, microseconds(torch.optim.AdamW(params).step)]
    for optimizer in (torch.optim.AdamW(params, fused=True, capturable=True), solvent.optim.AdamW(params)):
        times += [microseconds(optimizer.step), microseconds(replayed(optimizer.step))]
    state = optimizer.state  # while this is held, each step checks that no moment has moved
    times.append(microseconds(optimizer.step))
    del state
    return f"| {name} | {kind} | {len(params)} | " + " | ".join(f"{time:,.0f}" for time in times) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "efficientnet_v2_s", "vit_l_16"])
    names = parser.parse_args().models
    print("| Model | Type | Tensors | Roofline | PyTorch | Fused | In a graph | Solvent | In a graph | State in use |")
    print("|---|---|" + "---:|" * 8)
    for kind in TYPES:
        for name in names:
            print(row(name, kind), flush=True)


if __name__ == "__main__":
    main()
