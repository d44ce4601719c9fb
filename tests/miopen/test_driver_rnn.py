"""The driver's `rnn` and `rnn_seq` commands."""

import re

import pytest
import torch
from support.helpers import CPU

from solvent.core.measure.verification import random_inputs
from solvent.core.registry import parse_problem, solution
from solvent.errors import UsageError
from solvent.miopen.logs.lines import problems_in

LOG = "MIOpen(HIP): Command [LogCmdRNN] ./bin/MIOpenDriver"


@pytest.mark.parametrize(
    ("line", "directions", "rest"),
    [
        ("rnn --math_type 0", "fwd bwd wrw", "tf32 x=1x4x32 cell=tanh hidden=32"),
        ("rnnfp16 -n 8 -k 5 -W 6 -H 7 -m lstm -l 3 -r 1 -b 1 -F 6", "bwd wrw",
         "fp16 x=5x8x6 cell=lstm hidden=7 layers=3 bidirectional bias miopen_order"),
        (f"{LOG} rnnfp16 -n 5,3,2,1 -W 8 -H 8 -l 1 -b 0 -m gru -p 1 -r 0 -q 0 -k 3 -c 1 -F 1 -t 1 -w 1", "fwd",
         "fp16 x=10x8 cell=gru hidden=8 packed_steps=3 packed_batch=5 skips_input miopen_order"),
        ("rnnfp64 -n 3,2 -k 4 -m relu -c 1", "fwd", "fp64 x=9x32 cell=relu hidden=32 packed_steps=4 packed_batch=3"),
        ("rnn_seqbfp16 -F 2", "bwd", "bf16 x=10x4x32 cell=tanh hidden=32"),
        ("rnn_seq -K 2,7,3 -I 3 -F 4", "wrw",
         "fp32 x=15x32 cell=tanh hidden=32 packed_steps=7 packed_batch=4"),
    ],
)  # fmt: skip
def test_meanings(line, directions, rest):
    assert problems_in(line) == [parse_problem(f"rnn {direction} {rest}") for direction in directions.split()]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rnn -n 2,3 -k 2", "-n/--batchsize must be positive, and must not grow"),
        ("rnn -p 1 -W 8", "needs -W equal to -H"),
        ("rnn -m elman", "-m/--mode"),
        ("rnn -c 1 -F 2", "has no backward pass"),
        ("rnn_seq -n 2 -K 3,2,1", "-K/--seq_len_array has 3 lengths"),
        ("rnn_seq -K 11", "-K/--seq_len_array must hold lengths from 1 to -k/--seq_len"),
        ("rnn_seq -K 2,3", "-K/--seq_len_array must not grow"),
        (f"{LOG} rnn -n 4 -W 32 -H 32", "cut short"),
    ],
)
def test_a_refusal_names_its_cause(line, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        problems_in(line)


def test_the_lines_that_scripts_look_for(command):
    out = command("rnn -m lstm -n 3,2 -k 3 -W 4 -H 5 -l 2 -r 1 -b 1 -t 1 -w 1 -i 1")
    times = r"GPU Kernel Time Elapsed: [\d.]+ ms\nWall-clock Time Elapsed: [\d.]+ ms"
    timed = re.findall(rf"^(.*) RNN time results:\n{times}$", out, re.M)
    assert timed == ["Forward", "Backward Data", "Backward Weights"]
    assert re.findall(r"^(.*) Verifies on CPU and GPU$", out, re.M) == [
        *("Forward RNN", "final hidden", "final cell"),
        *("Backward RNN Data", "initial hidden state", "inital cell state", "Backward RNN Weights"),
    ]


def test_replay_counts_logged_and_bare_commands(command, tmp_path):
    flags = "-n 4 -W 8 -H 8 -l 2 -b 1 -m gru -p 0 -r 0 -q 0 -k 3 -F 1 -t 1 -w 1"
    (log := tmp_path / "rnn.log").write_text(f"{LOG} rnnfp64 {flags}\n" * 2)
    (listed,) = command(f"replay {log} --list --json")
    assert listed == listed | {"problem": str(*problems_in(f"rnnfp64 {flags}")), "count": 2}


@pytest.mark.parametrize(("cell", "to_pytorch"), [("lstm", [0, 1, 3, 2]), ("gru", [1, 0, 2])])
def test_miopens_gate_order(cell, to_pytorch):
    (problem,) = problems_in(f"rnnfp64 -m {cell} -k 3 -W 4 -H 5 -l 2 -b 1 -F 1")
    inputs = random_inputs(problem, CPU)
    found = dict(
        zip(problem.named_outputs, solution(problem, CPU, "rnn.composed.fwd").build(CPU)(*inputs), strict=True)
    )
    given = dict(zip(problem.named_inputs, inputs, strict=True))
    params = [t.unflatten(0, (-1, 5))[to_pytorch].flatten(0, 1) for name, t in given.items() if name[0] in "wb"]
    h, c = (torch.cat([given.get(f"{name}_0_l{i}", given["h_0_l0"]) for i in (0, 1)]) for name in "hc")
    y, *_ = getattr(torch, cell)(
        given["x_l0"], (h, c) if cell == "lstm" else h, params, True, 2, 0, False, False, False
    )
    torch.testing.assert_close(found["y_l1"], y)
