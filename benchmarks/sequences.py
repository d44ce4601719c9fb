"""Times recurrent layers and CTC loss beside PyTorch's, through the public functions and with the vendor off.

    python benchmarks/sequences.py [--types bf16 fp16 fp32] [--cases NAME ...] [--modes train infer] [--no-graphs]

Times are between two events around a call, so without a CUDA graph they include what the host makes the GPU wait.
`train` is forward and backward. fp32 follows PyTorch's switch, which allows TF32 by default. CTC loss runs in
fp32 only, as PyTorch's does, and not in a graph, since PyTorch's cannot be captured.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterable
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


CTC_CASES = {  # frames, batch, classes, labels
    "characters": (800, 32, 29, 200),
    "word_pieces": (400, 32, 5000, 80),
    "text_lines": (80, 256, 97, 25),
    "long": (3000, 8, 32, 600),
}


def in_mode(forward: Call, trains: bool, leaves: list[torch.Tensor], dy: torch.Tensor) -> Call:
    return (lambda: torch.autograd.grad(forward(), leaves, dy)) if trains else torch.no_grad()(forward)


def ctc_calls(case: tuple[int, int, int, int], fuses: bool, trains: bool) -> tuple[Call, Call]:
    """Both start from logits. The lengths are lists, which fall to a half."""
    x = torch.randn(case[:3], device="cuda", requires_grad=True)
    targets, dy = torch.randint(1, case[2], (case[1], case[3]), device="cuda"), torch.randn((), device="cuda")
    given = targets, *(torch.linspace(most, most // 2, case[1]).long().tolist() for most in (case[0], case[3]))

    def ours() -> torch.Tensor:
        if fuses:
            return solvent.functional.ctc_loss_with_logits(x, *given)
        return solvent.functional.ctc_loss(x.log_softmax(2), *given)

    def theirs() -> torch.Tensor:
        return torch.nn.functional.ctc_loss(x.log_softmax(2), *given)

    return in_mode(ours, trains, [x], dy), in_mode(theirs, trains, [x], dy)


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

    return in_mode(ours, trains, [x, *parameters], dy), in_mode(theirs, trains, [x, *parameters], dy)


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


def compare(title: str, rows: Iterable[tuple[str, tuple[Call, Call]]], repeats: int, graphs: bool) -> None:
    """Prints a line for each named pair of calls, and then their mean."""
    ratios: dict[str, list[float]] = {}
    for name, sides in rows:
        ours, theirs = (measure(call, repeats, graphs) for call in sides)
        figures = {unit: (ours[unit], theirs[unit]) for unit in ours if unit in theirs}
        columns = [f"{a:8.0f} /{b:7.0f} {unit} ({b / a:5.2f}x)" for unit, (a, b) in figures.items()]
        print(f"{title} {name:17}", *columns, flush=True)
        for unit, (a, b) in figures.items():
            ratios.setdefault(unit, []).append(b / a)
    if means := [f"{unit} {statistics.geometric_mean(r):.2f}x ({min(r):.2f}x)" for unit, r in ratios.items()]:
        print(f"{title} geometric mean (worst): {', '.join(means)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *CTC_CASES], default=[*CASES, *CTC_CASES])
    parser.add_argument("--modes", nargs="+", choices=("train", "infer"), default=["train", "infer"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-graphs", action="store_true")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Each figure is Solvent's / PyTorch's.")
    with solvent.options(vendor=False), torch.cuda.stream(torch.cuda.Stream()):  # the default cannot be captured
        for mode, kind in itertools.product(arguments.modes, arguments.types):
            rows = (
                (name, calls(CASES[name], TYPES[kind], mode == "train")) for name in arguments.cases if name in CASES
            )
            compare(f"{mode} {kind}", rows, arguments.repeats, not arguments.no_graphs)
        names = [name for name in arguments.cases if name in CTC_CASES and "fp32" in arguments.types]
        for mode, fuses in itertools.product(arguments.modes, (False, True)):
            rows = ((name, ctc_calls(CTC_CASES[name], fuses, mode == "train")) for name in names)
            compare(f"{mode} ctc_loss{'_with_logits' * fuses}", rows, arguments.repeats, graphs=False)


if __name__ == "__main__":
    main()
