"""The driver's `ctc` command."""

import re

import pytest

from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.miopen.logs.lines import problems_in

LOGGED = "MIOpen(HIP): Command [LogCmdCTC] ./bin/MIOpenDriver ctc  -a 0 -b 1000 -c 28 -m 0 -n 3 -l 4,0,2 -k 9,12,5"


@pytest.mark.parametrize(
    ("line", "rest"),
    [
        ("ctc", "fp32 x=20x4x10 targets=20 longest=5 logits"),
        ("ctcbfp16 -n 5 -l 3,2 -k 7,9,4 -b -1", "bf16 x=9x5x10 targets=11 longest=3 logits"),
        (LOGGED, "fp32 x=12x3x29 targets=6 longest=4 blank=28"),
    ],
)
def test_meanings(line, rest):
    assert problems_in(line) == [parse_problem(f"ctc both {rest} label_type=int32 length_type=int32")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ctc -n 2 -k 9,9,9", "-k/--input_len has 3 lengths"),
        ("ctc -k 9,0", "-k/--input_len must be positive"),
        ("ctc -k 9,4", "-l/--label_len has 5 labels for a sample of only 4 frames"),
        ("ctc -a 1", "-a/--ctcalgo"),
    ],
)
def test_a_refusal_names_its_cause(line, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        problems_in(line)


def test_the_lines_that_scripts_look_for(command):
    out = command("ctc -t 1 -i 1")
    assert re.findall(r"^GPU Kernel Time (.*) Elapsed: [\d.]+ ms", out, re.M) == ["Forward Conv."]
    assert re.findall(r"^(.*) Verifies on CPU and GPU$", out, re.M) == ["CTC loss", "CTC gradient"]


def test_replay_counts_logged_commands(command, tmp_path):
    (log := tmp_path / "ctc.log").write_text(f"{LOGGED}\n" * 2)
    listed = command(f"replay {log} --list --json")
    assert [(each["problem"], each["count"]) for each in listed] == [(str(each), 2) for each in problems_in(LOGGED)]
