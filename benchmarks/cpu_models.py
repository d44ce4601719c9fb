"""Times models on one CPU core with default settings, accelerated beside the original.

    python benchmarks/cpu_models.py

Speed is the median, over pairs of calls, of the original's time over the accelerated model's.
"""

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torchvision
from torch import nn

import solvent

_SECONDS = 5


def _lenet() -> nn.Module:
    features = (layer for c, k in ((3, 6), (6, 16)) for layer in (nn.Conv2d(c, k, 5), nn.ReLU(), nn.MaxPool2d(2)))
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 10))


_MODELS = {
    "lenet": (_lenet, (1, 3, 32, 32)),
    **{
        name: (getattr(torchvision.models, name), (2, 3, 128, 128))
        for name in ("resnet18", "mobilenet_v2", "convnext_tiny")
    },
}


def _seconds(step: Callable[[nn.Module], object], model: nn.Module) -> float:
    start = time.perf_counter()
    step(model)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    for name, (build, shape) in _MODELS.items():
        x = torch.randn(shape)
        steps = {"inference": torch.no_grad()(lambda m, x=x: m(x)), "training": lambda m, x=x: m(x).sum().backward()}
        for work, step in steps.items():
            theirs = build().train(work == "training")
            ours = solvent.accelerate(copy.deepcopy(theirs))
            first, ratios, end = _seconds(step, ours), [], time.monotonic() + _SECONDS
            while time.monotonic() < end:
                ratios.append(_seconds(step, theirs) / _seconds(step, ours))
            print(f"{name} {work}: {statistics.median(ratios):.2f}x; the first call takes {first:.2f} s")


if __name__ == "__main__":
    main()
