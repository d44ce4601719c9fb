"""Times the calls of an accelerated model that are not warm. Each prints one JSON object.

python benchmarks/first_calls.py first resnet50_train     # the first step; empty SOLVENT_CACHE_DIR for a cold one
python benchmarks/first_calls.py sizes accelerate         # or eager: ResNet-50 on a new image size each call
"""

import argparse
import json
import random
import statistics

import torch
from timing import wall_ms
from workloads import WORKLOADS, instance_of, step_of

import solvent

_SIDES = range(160, 641)


def first(name: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    return {"first_step_s": wall_ms(step_of(workload, *instance_of(workload), "accelerate")) / 1e3}


@torch.inference_mode()
def sizes(side: str) -> dict[str, float]:
    """Inference on one bf16 image. The first 60 sizes warm it up, and 60 more count."""
    model = WORKLOADS["resnet50_infer_1"].build().to("cuda", torch.bfloat16).eval()
    model = solvent.accelerate(model) if side == "accelerate" else model
    times = []
    for size in random.Random(0).sample([(height, width) for height in _SIDES for width in _SIDES], 120):
        x = torch.randn(1, 3, *size, device="cuda", dtype=torch.bfloat16)
        times.append(wall_ms(lambda x=x: model(x)))
    counted = times[60:]
    return {"median_ms": statistics.median(counted), "mean_ms": statistics.mean(counted), "slowest_ms": max(counted)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("first").add_argument("which", choices=WORKLOADS)
    commands.add_parser("sizes").add_argument("which", choices=("accelerate", "eager"))
    given = parser.parse_args()
    figures = (first if given.command == "first" else sizes)(given.which)
    print(json.dumps(vars(given) | {name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
