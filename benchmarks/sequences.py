"""Times recurrent layers beside PyTorch's, through the public functions and with the vendor off.

    python benchmarks/sequences.py [--types bf16 fp16 fp32] [--cases NAME ...] [--modes train infer] [--no-graphs]

Times are between two events around a call, so without a CUDA graph they include what the host makes the GPU wait.
`train` is forward and backward. fp32 follows PyTorch's switch, which allows TF32 by default.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence

import solvent

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FUNCTIONS = {"LSTM": solvent.functional.lstm, "GRU": solvent.functional.gru, "RNN": solvent.functional.rnn_tanh}
Call = Callable[[], Any]


class Case(NamedTuple):
    cell: str
    layers: int
    bidirectional: bool
    steps: int
    batch: int
    inputs: int
    hidden: int
    packed: bool = False


CASES = {
    "persistent_rule": Case("LSTM", 1, False, 1024, 16, 768, 768),
    "language_model": Case("LSTM", 2, False, 128, 64, 1024, 1024),
    "speech_encoder": Case("LSTM", 4, True, 400, 32, 512, 512, packed=True),
    "text_recognition": Case("LSTM", 2, True, 80, 256, 512, 256),
    "forecast": Case("LSTM", 2, False, 336, 128, 16, 128),
    "streaming": Case("LSTM", 2, False, 200, 1, 640, 640),
    "speech_gru": Case("GRU", 3, True, 300, 32, 800, 800),
    "policy": Case("GRU", 1, False, 128, 256, 512, 512),
    "vocoder_gru": Case("GRU", 1, False, 2048, 32, 512, 896),
    "plain": Case("RNN", 1, False, 50, 32, 1760, 1760),
    "wide": Case("LSTM", 1, False, 25, 64, 4096, 4096),
}


def calls(case: Case, dtype: torch.dtype, trains: bool) -> tuple[Call, Call]:
    """Solvent's call and PyTorch's, on the same tensors."""
    place: dict[str, Any] = {"device": "cuda", "dtype": dtype}
    module = getattr(torch.nn, case.cell)(
        case.inputs, case.hidden, case.layers, bidirectional=case.bidirectional, **place
    )
    x, parameters = (
        torch.randn(case.steps, case.batch, case.inputs, requires_grad=True, **place),
        [*module.parameters()],
    )
    lengths = torch.linspace(case.steps, case.steps // 2, case.batch).long()
    rows = [int(lengths.sum())] if case.packed else x.shape[:2]
    dy = torch.randn(*rows, (1 + case.bidirectional) * case.hidden, **place)
    shared = None, parameters, True, case.layers, 0.0, True, case.bidirectional

    def ours() -> torch.Tensor:
        arguments = (*pack_padded_sequence(x, lengths)[:2], *shared) if case.packed else (x, *shared, False)
        return FUNCTIONS[case.cell](*arguments)[0]

    def theirs() -> Any:
        return module(pack_padded_sequence(x, lengths))[0].data if case.packed else module(x)[0]

    def in_mode(forward: Call) -> Call:
        return (lambda: torch.autograd.grad(forward(), [x, *parameters], dy)) if trains else torch.no_grad()(forward)

    return in_mode(ours), in_mode(theirs)


def microseconds(call: Call, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        call()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 500)
    return statistics.median(times)


def peak_mebibytes(call: Call) -> float:
    """The most memory that a call takes, besides what was in use before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def replayed(call: Call) -> Call:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        call()
    finally:
        graph.capture_end()
    graph.replay()
    return graph.replay


def measure(call: Call, repeats: int, graphs: bool) -> dict[str, float]:
    """The figures of one side. A call that cannot be captured has none for a graph."""
    call()
    figures = {"MiB": peak_mebibytes(call), "us": microseconds(call, repeats)}
    if graphs:
        try:
            figures["us in a graph"] = microseconds(replayed(call), repeats)
        except RuntimeError as error:
            print(f"  not captured: {str(error).splitlines()[0]}")
    return figures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", choices=("train", "infer"), default=["train", "infer"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-graphs", action="store_true")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Each figure is Solvent's / PyTorch's.")
    with solvent.options(vendor=False), torch.cuda.stream(torch.cuda.Stream()):  # the default cannot be captured
        for mode, kind in itertools.product(arguments.modes, arguments.types):
            ratios: dict[str, list[float]] = {}
            for name in arguments.cases:
                sides = calls(CASES[name], TYPES[kind], mode == "train")
                ours, theirs = (measure(call, arguments.repeats, not arguments.no_graphs) for call in sides)
                figures = {unit: (ours[unit], theirs[unit]) for unit in ours if unit in theirs}
                columns = [f"{a:8.0f} /{b:7.0f} {unit} ({b / a:5.2f}x)" for unit, (a, b) in figures.items()]
                print(f"{mode} {kind} {name:17}", *columns, flush=True)
                for unit, (a, b) in figures.items():
                    ratios.setdefault(unit, []).append(b / a)
            means = [f"{unit} {statistics.geometric_mean(r):.2f}x ({min(r):.2f}x)" for unit, r in ratios.items()]
            print(f"{mode} {kind} geometric mean (worst): {', '.join(means)}")


if __name__ == "__main__":
    main()
