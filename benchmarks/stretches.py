"""Times a channels-first torchvision model in bf16, with and without its stretch in channels last. The vendor is off.

    python benchmarks/stretches.py train resnet50 128    # or infer

It prints one JSON object for each.
"""

import argparse
import json
from collections.abc import Callable
from unittest import mock

import torch
import torchvision
from models import time_steps

import solvent
from solvent.pytorch import relayout


def step_of(work: str, name: str, batch: int) -> Callable[[], None]:
    model = solvent.accelerate(torchvision.models.get_model(name).cuda())
    is_video = name in torchvision.models.list_models(torchvision.models.video)
    x = torch.randn(batch, 3, *((16, 112, 112) if is_video else (224, 224)), device="cuda")
    if work == "infer":
        model, x = model.bfloat16().eval(), x.bfloat16()

    @torch.inference_mode()
    def infer() -> None:
        model(x)

    def train() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
        model.zero_grad()
        y.backward(torch.ones_like(y))

    return infer if work == "infer" else train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=("train", "infer"))
    parser.add_argument("model")
    parser.add_argument("batch", type=int)
    given = parser.parse_args()
    with solvent.options(vendor=False), torch.cuda.stream(torch.cuda.Stream()):
        for channels in (0, relayout._MOST_CHANNELS):
            with mock.patch.object(relayout, "_MOST_CHANNELS", channels):
                times = time_steps(step_of(given.work, given.model, given.batch))
            print(json.dumps(vars(given) | {"stretch": bool(channels)} | times))


if __name__ == "__main__":
    main()
