"""Trains a small residual network twice, on PyTorch and accelerated, and prints both loss curves.

The task needs no download: tell which of ten patterns is hidden in a noisy image.
"""

import argparse
import copy
import statistics

import torch
from torch import nn

import solvent

STEPS, SHOWN_EVERY, BATCH, CLASSES = 200, 20, 32, 10


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = convolution(channels, channels), convolution(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def train(model: nn.Module, patterns: torch.Tensor) -> list[float]:
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
    for _ in range(STEPS):
        labels = torch.randint(CLASSES, (BATCH,), device=patterns.device)
        loss = nn.functional.cross_entropy(model(patterns[labels] + 2 * torch.randn_like(patterns[labels])), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=16, help="of the images")
    size, device = parser.parse_args().size, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    patterns = torch.randn(CLASSES, 3, size, size, device=device)
    features = convolution(3, 16), nn.ReLU(), nn.MaxPool2d(2), Block(16), nn.AdaptiveAvgPool2d(2)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(64, CLASSES)).to(device)

    accelerated = solvent.accelerate(copy.deepcopy(model))

    curves = train(model, patterns), train(accelerated, patterns)
    print("step  PyTorch  Solvent")
    for end in range(SHOWN_EVERY, STEPS + 1, SHOWN_EVERY):
        print(f"{end:4}", *(f"{statistics.mean(curve[end - SHOWN_EVERY : end]):8.4f}" for curve in curves))
    print(f"\n{solvent.report(accelerated, patterns)}")


if __name__ == "__main__":
    main()
