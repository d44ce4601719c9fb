"""Times whole torchvision models, accelerated with the vendor off, beside eager PyTorch and torch.compile.

    python benchmarks/models.py train resnet50 last solvent    # or eager, or compile
    python benchmarks/models.py sizes resnet50 last solvent    # or eager, or search (cudnn.benchmark)

It prints one JSON object. Each side gets a process of its own, so that first steps and peak memory are its own.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

import torch
import torchvision

import solvent

_LAYOUTS = {"last": torch.channels_last, "first": torch.contiguous_format}


def milliseconds(call: Callable[[], object], times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call()
    torch.cuda.synchronize()
    return round((time.perf_counter() - start) * 1e3 / times, 2)


def prepared(name: str, layout: str, side: str) -> torch.nn.Module:
    model = getattr(torchvision.models, name)().cuda().to(memory_format=_LAYOUTS[layout])
    return {"solvent": solvent.accelerate, "compile": torch.compile}.get(side, lambda model: model)(model)


def training_step(name: str, layout: str, side: str, batch: int) -> Callable[[], None]:
    torch.backends.cudnn.benchmark = True
    model = prepared(name, layout, side)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)
    x = torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=_LAYOUTS[layout])
    labels = torch.randint(1000, (batch,), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def time_steps(step: Callable[[], None]) -> dict[str, float]:
    """Of a step that has run before. Each time is the best of three means of 20."""
    milliseconds(step, 3)
    torch.cuda.reset_peak_memory_stats()
    plain = min(milliseconds(step, 20) for _ in range(3))
    peak = torch.cuda.max_memory_allocated() // 2**20
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        step()
    return {"plain_ms": plain, "graph_ms": min(milliseconds(graph.replay, 20) for _ in range(3)), "peak_mib": peak}


def train(name: str, layout: str, side: str, batch: int) -> dict[str, float]:
    with torch.cuda.stream(torch.cuda.Stream()):
        step = training_step(name, layout, side, batch)
        return {"first_step_s": round(milliseconds(step) / 1e3, 1), **time_steps(step)}


def sizes(name: str, layout: str, side: str, batch: int) -> dict[str, float]:
    """Inference in bf16 on images of 160 to 640 pixels a side. The first 60 sizes compile, and 60 new ones count."""
    torch.backends.cudnn.benchmark = side == "search"
    model = prepared(name, layout, side).to(torch.bfloat16).eval()
    times = []
    for size in random.Random(0).sample([(h, w) for h in range(160, 641) for w in range(160, 641)], 120):
        x = torch.randn(batch, 3, *size, device="cuda", dtype=torch.bfloat16).to(memory_format=_LAYOUTS[layout])
        with torch.inference_mode():
            times.append(milliseconds(lambda x=x: model(x)))
    with torch.inference_mode():
        repeated = milliseconds(lambda: model(x), 20)
    new = times[60:]
    summaries = {"median_ms": statistics.median, "mean_ms": statistics.mean, "slowest_ms": max}
    return {name: round(summary(new), 2) for name, summary in summaries.items()} | {"repeated_ms": repeated}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=("train", "sizes"))
    parser.add_argument("model")
    parser.add_argument("layout", choices=_LAYOUTS)
    parser.add_argument("side", choices=("solvent", "eager", "compile", "search"))
    parser.add_argument("--batch", type=int, help="by default 128 for training, and else 1")
    given = parser.parse_args()
    work, batch = (train, given.batch or 128) if given.work == "train" else (sizes, given.batch or 1)
    with solvent.options(vendor=False):
        print(json.dumps(vars(given) | {"batch": batch} | work(given.model, given.layout, given.side, batch)))


if __name__ == "__main__":
    main()
