"""Trains a convolution, LSTM and CTC model twice, on PyTorch and accelerated, and prints both loss curves.

The task needs no download: spell the symbols in a noisy signal, without being told where each one lies.
"""

import argparse
import copy
import statistics

import torch
from torch import nn

import solvent

BATCH, FEATURES, SYMBOLS, LONGEST, FRAMES_PER_SYMBOL, SHOWN_EVERY = 16, 12, 8, 5, 6, 10


class Recognizer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Sequential(nn.Conv1d(FEATURES, 32, 5, stride=2, padding=2), nn.ReLU())
        self.lstm = nn.LSTM(32, 32, bidirectional=True)
        self.head, self.loss = nn.Linear(64, 1 + SYMBOLS), nn.CTCLoss()

    def forward(self, signal: torch.Tensor, targets: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.convolution(signal).permute(2, 0, 1))
        return self.loss(self.head(states).log_softmax(2), targets, lengths * FRAMES_PER_SYMBOL // 2, lengths)


def batch(sounds: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Signals, their symbols from 1 up, and the number of symbols in each."""
    targets = torch.randint(SYMBOLS, (BATCH, LONGEST), device=sounds.device)
    lengths = torch.randint(2, LONGEST + 1, (BATCH,), device=sounds.device)
    signal = sounds[targets].flatten(1, 2).mT.contiguous()
    return signal + torch.randn_like(signal), 1 + targets, lengths


def train(model: nn.Module, sounds: torch.Tensor, steps: int) -> list[float]:
    torch.manual_seed(1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(steps):
        loss = model(*batch(sounds))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps, device = parser.parse_args().steps, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    sounds, model = torch.randn(SYMBOLS, FRAMES_PER_SYMBOL, FEATURES, device=device), Recognizer()

    accelerated = solvent.accelerate(copy.deepcopy(model).to(device))

    curves = train(model.to(device), sounds, steps), train(accelerated, sounds, steps)
    print("step  PyTorch  Solvent")
    for end in range(SHOWN_EVERY, steps + 1, SHOWN_EVERY):
        print(f"{end:4}", *(f"{statistics.mean(curve[end - SHOWN_EVERY : end]):8.4f}" for curve in curves))
    print(f"\n{solvent.report(accelerated, batch(sounds))}")


if __name__ == "__main__":
    main()
