"""`solvent find`: a ranked table of solvers for each problem."""

from __future__ import annotations

from collections.abc import Sequence

from solvent.cli.bench.baseline import beside_pytorch, let_pytorch_tune
from solvent.cli.common import Parser, by_solver, chosen_device, print_json, print_ranking, result_object
from solvent.core.heuristics.candidates import candidates
from solvent.core.heuristics.record_trials import remember
from solvent.core.measure.find import find, precompile
from solvent.core.measure.verification import check_size
from solvent.core.options import CURRENT
from solvent.core.registry import parse_problem
from solvent.runtime.device import Device

_RESNET_LAYERS = (
    "conv fwd {dtype} x={batch}x3x224x224:cl w=64x3x7x7:cl stride=2 padding=3",
    "conv fwd {dtype} x={batch}x64x56x56:cl w=256x64x1x1",
    "conv fwd {dtype} x={batch}x128x28x28 w=128x128x3x3 padding=1",
    "conv bwd {dtype} x={batch}x256x28x28:cl w=256x256x3x3:cl stride=2 padding=1",
    "conv wrw {dtype} x={batch}x1024x14x14 w=256x1024x1x1",
)


def _resnet_layers(device: Device) -> list[str]:
    dtype, batch = ("fp16", 128) if device.is_gpu else ("fp32", 8)
    return [line.format(dtype=dtype, batch=batch) for line in _RESNET_LAYERS]


def run(words: Sequence[str]) -> int:
    parser = Parser("find", "Checks and times every applicable solver, and ranks them beside PyTorch.")
    parser.add_argument(
        "problems",
        nargs="*",
        metavar="PROBLEM",
        help="such as 'conv fwd fp16 x=8x64x56x56:cl w=64x64x3x3:cl padding=1'; by default five ResNet-50 layers",
    )
    arguments = parser.parse_intermixed_args(words)
    device = chosen_device(arguments.device)
    lines = arguments.problems or _resnet_layers(device)
    if " " not in lines[0]:  # one problem, typed without quotes
        lines = [" ".join(lines)]
    problems = [parse_problem(line) for line in lines]
    for problem in problems:
        check_size(problem, device)
    choices = [candidates(problem, device, CURRENT.get()) for problem in problems]

    if not arguments.json:
        print(f"Device: {device.name}\n", flush=True)
    let_pytorch_tune()
    precompile((solution for solutions in choices for solution in solutions), device)
    status = 0
    for solutions in choices:
        trials = find(solutions, device, thorough=True)
        remember(trials, device, as_search=True)
        status |= any(trial.is_bad for trial in trials)
        if arguments.json:
            for trial in by_solver(trials):
                print_json(result_object(trial, "find"))
        else:
            vendor = next((trial.seconds for trial in trials if trial.solution.solver.family == "vendor"), None)
            print_ranking(trials, vendor or beside_pytorch(trials[0].solution, device)[1])
    return status
