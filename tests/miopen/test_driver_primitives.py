"""The driver's commands for pooling, activations, softmax, norms, LRN, reductions, tensor operations and dropout."""

import re
import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import ROOT, solver

from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.miopen.driver.bases import BASES
from solvent.miopen.logs.lines import problems_in

SMALL = "-n 2 -c 4 -H 5 -W 6"
LOG = "MIOpen(HIP): Command [LogCmd] ./bin/MIOpenDriver"
# A driver line, and its problems. `both` stands for fwd and then bwd.
MEANINGS = [
    ("pool", "pool both fp32 x=100x3x32x32 mode=max kernel=3 stride=1 indices=window"),
    ("pool -F 1", "pool fwd fp32 x=100x3x32x32 mode=max kernel=3 stride=1"),
    (f"{LOG} poolfp16 -M 1 --input 2x4x9x8,288x1x32x4 -y 3 -x 2 -p 1 -q 0 -v 2 -u 1 -m max -F 0 -t 1",
     "pool both fp16 x=2x4x9x8:cl mode=max kernel=3x2 stride=2x1 padding=1x0 indices=image"),
    ("poolbfp16 -W 2x4x5x9x8,NDHWC -Z 2 -s 3 -o 1 -F 2 -I miopenIndexUint32",
     "pool bwd bf16 x=2x4x5x9x8:cl mode=max kernel=2x3x3 stride=3x1x1 padding=1x0x0 indices=image"),
    ("pool -d 3 -n 2 -c 4 -D 5 -H 6 -W 7 -m avg -p 1",
     "pool both fp32 x=2x4x5x6x7 mode=avg kernel=3 stride=1 padding=0x1x0"),
    ("pool -W 8 -F 1 --indices 1", "pool fwd fp32 x=100x3x32x8 mode=max kernel=3 stride=1 indices=window"),
    ("pool -W 2x4x8x8 -O 2x4x8x6 -D 2x4x8x8 -H 2x4x8x6,NHWC -m avg_in -p 1 -F 2",
     "pool bwd fp32 x=2x4x8x8 mode=avg kernel=3 stride=1 padding=1x0 count_padding dy=2x4x8x6:cl"),
    ("pool -W 2x4x8x8 -z valid -p 1 -F 1", "pool fwd fp32 x=2x4x8x8 mode=max kernel=3 stride=1"),
    ("pool -W 2x4x8x7 -z same -v 2 -u 2 -m avg_in -F 1",
     "pool fwd fp32 x=2x4x8x7 mode=avg kernel=3 stride=2 padding=0x1 ceil divisor=9"),
    ("pool -W 2x4x9 -u 3 --dilation 2 --ceil 1 -F 1", "pool fwd fp32 x=2x4x9 mode=max kernel=3 dilation=2 ceil"),
    ("poolfp64 -W 2x4x9x9 --adaptive 2x3", "pool both fp64 x=2x4x9x9 mode=max output=2x3 indices=image"),
    ("activ", "activation both fp32 x=100x3x32x32 function=relu"),
    *((f"activ {SMALL} -F 1 -m {mode} -A 0.5 -B 2 -G 3", f"activation fwd fp32 x=2x4x5x6 function={function}")
      for mode, function in enumerate(["identity", "sigmoid", "tanh:0.5:2", "relu", "softplus", "abs", "power:0.5:2:3",
                                       "clamp:0:0.5", "leaky_relu:0.5", "elu:0.5", "clamp:0.5:2"])),
    (f"activfp16 {SMALL} -m 1 --forw 2", "activation bwd fp16 x=2x4x5x6 function=sigmoid from_result"),
    (f"activbfp16 {SMALL} -m gelu --layout nhwc", "activation both bf16 x=2x4x5x6:cl function=gelu"),
    (f"activ {SMALL} -F 1 -m elu -A 2", "activation fwd fp32 x=2x4x5x6 function=elu:2"),
    (f"activ {SMALL} -F 1 -m elu:3 -A 2", "activation fwd fp32 x=2x4x5x6 function=elu:3"),
    ("prelu", "activation bwd fp32 x=256x4x1x1x8723 slopes=1"),
    ("prelu --input 2x4x5 --weight 4", "activation bwd fp32 x=2x4x5 slopes=4"),
    ("prelu --DimLengths 2,4,5", "activation bwd fp32 x=2x4x5 slopes=1"),
    ("prelufp16 -D 2x4x5 -P 4 -F 0", "activation both fp16 x=2x4x5 slopes=4"),
    ("softmax", "softmax both fp32 x=100x3x32x32 dims=1"),
    (f"softmaxfp16 {SMALL} -F 1 -a 2 -m 0 -A 1 -B 0.5", "softmax fwd fp16 x=2x4x5x6 dims=1x2x3 log blended"),
    (f"softmax {SMALL} -F 1 -a 0", "softmax fwd fp32 x=2x4x5x6 dims=1"),
    ("lrn", "lrn both fp32 x=100x3x32x32 size=5 within"),
    (f"{LOG} lrn -A 0.0001 -B 0.75 -F 2 -H 5 -K 2 -N 3 -W 6 -c 4 -m 1 -n 2", "lrn bwd fp32 x=2x4x5x6 size=3"),
    ("layernorm", "norm fwd fp32 x=100x3x32x32 last=1 saved"),
    ("layernormbfp16 -X 2x4x8 -o 1 -m 1 -F 2", "norm bwd bf16 x=2x4x8 last=2 weight=bf16 bias=bf16"),
    ("layernorm -n 2 -c 4 -W 8", "norm fwd fp32 x=2x4x32x8 last=1 saved"),
    (f"{LOG} layernormfp32 -n 2 -c 4 -W 8 -F 1 -m 0", "norm fwd fp32 x=2x4x8 last=1 saved"),
    ("addlayernorm -X 2x8 -o 1", "norm fwd fp32 x=2x8 last=1 residual=2x8 saved"),
    ("addlayernorm -X 2x8 -o 0 -m 3", "norm fwd fp32 x=2x8 last=2 weight=fp32 bias=fp32 residual=2x8 saved"),
    ("t5layernormfp16", "norm both fp16 x=100x3x32x32 last=1 rms weight=fp16 saved"),
    ("t5layernorm -X 2x8 -m 4 -F 1", "norm fwd fp32 x=2x8 last=1 rms saved"),
    (f"groupnorm {SMALL}", "norm fwd fp32 x=2x4x14x5x6 groups=4 saved"),
    (f"{LOG} groupnormfp64 {SMALL} -g 2 -m 0 -F 1", "norm fwd fp64 x=2x4x5x6 groups=2 saved"),
    (f"groupnormfp16 {SMALL} -D 0 -g 2 -m 1 -F 0 --layout NHWC --activ_mode silu",
     "norm both fp16 x=2x4x5x6:cl groups=2 weight=fp16 bias=fp16 activation=silu saved"),
    ("reduce", "reduce fwd fp32 x=100x60x16x240 op=sum dims=0x2"),
    (f"{LOG} reducefp -A 2 -B 0 -C 1 -D 4,1,6 -I 0 -N 1 -O 7 -R 1,2",
     "reduce fwd fp32 x=4x1x6 op=norm2 dims=1x2 blended"),
    ("reducefp16 -D 4,6 -R 1 -O 4 -I 1 -C 0 -F 0", "reduce both fp16 x=4x6 op=absmax dims=1 indices"),
    ("reducefp64 -D 4,6 -R 0 -O 5 -C 6", "reduce fwd fp64 x=4x6 op=mean dims=0"),
    ("reducecalculation", "reduce fwd fp32 x=256x4x8732 op=sum dims=1"),
    ("reducecalculationbfp16 -X 4x6 -R 0 -O 1", "reduce fwd bf16 x=4x6 op=prod dims=0"),
    ("reduceextreme", "reduce fwd fp32 x=21x500x375 op=min dims=0 indices"),
    ("reduceextreme -n 2 -c 3 -R 2 -O 4", "reduce fwd fp32 x=2x3x375 op=max dims=2 indices"),
    ("tensorop", "tensor_op fwd fp32 x=64x3x32x32 op=set scaled"),
    (f"tensoropfp16 {SMALL} -o 1 -v 2", "tensor_op fwd fp16 x=2x4x5x6 op=copy scaled"),
    (f"tensorop {SMALL} -o 2 -G 1", "tensor_op fwd fp32 x=2x4x5x6 op=add other=2x4x5x6 old=2x4x5x6"),
    (f"tensorop {SMALL} -o 5 -B 2 --other 1x4x1x1", "tensor_op fwd fp32 x=2x4x5x6 op=max other=1x4x1x1 scaled"),
    ("dropout", "dropout both fp32 x=4"),
    ("dropoutfp16 -d 2,3,4 -e 1 -F 2 -p 0.1 -l 0 -m 0", "dropout bwd fp16 x=2x3x4 mask"),
    ("softmax fwd fp16 x=2x3 dims=0 -t 1", "softmax fwd fp16 x=2x3 dims=0"),
]  # fmt: skip


@pytest.mark.parametrize(("line", "expected"), MEANINGS)
def test_flags_mean_what_they_do_in_miopen(line, expected):
    lines = dict.fromkeys(expected.replace(" both ", f" {direction} ") for direction in ("fwd", "bwd"))
    assert problems_in(line) == list(map(parse_problem, lines))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("??? -M 0", "poolbfp16"),
        ("reduceint8", "the type int8 is not supported"),
        ("pool -F 3", "-F/--forw"),
        ("pool -m sum", "-m/--mode"),
        ("pool -W 2x3", "3 to 5 lengths"),
        ("pool -W 2x0x4x4", "above 0"),
        ("pool -W 2x3x4x4,NDHWC", "NCHW or NHWC"),
        ("pool -W 2x3x4x4,4x1", "a stride for each length"),
        ("pool -W 2x3x4x4 -n 2", "both give the shape"),
        ("pool -W 2x3x4x4 -d 3", "contradicts"),
        ("pool -O 100x3x30x30,NHWC", "-O/--output must be 100x3x30x30"),
        ("pool -D 100x3x32x32,NHWC", "-D/--dinput must be"),
        ("pool -H 1x3x30x30", "the shape 100x3x30x30"),
        ("pool -p 2", "half of effective kernel size"),
        ("pool --input 1x1x2x2 -y 1025 -x 1025 -p 512 -q 512", "at most 64 times as large as the image"),
        ("pool -y 33 -M 1", "too small"),
        ("pool -y 13 -x 13", "use -M 1"),
        ("pool -z same -y 2", "even window"),
        ("pool -z same --ceil 1", "use one"),
        ("pool --adaptive 2 -y 2", "takes no -y/--win_h"),
        ("pool -I int8", "-I/--index_type"),
        ("pool -j input.bin", "from a file"),
        ("activ -m 11", "at most 10"),
        ("activ -m gellu", "'gelu'"),
        ("activ -m 8 -A nan", "finite"),
        ("activ --layout NDHWC", "--layout"),
        ("prelu -P 3", "must be 1 or the channels"),
        ("softmax -a 3", "-a/--algorithm"),
        ("softmax -B inf", "-B/--beta must be from"),
        ("lrn -m 2", "-m/--mode"),
        ("lrn -K 0", "-K/--lrnK"),
        ("layernorm -X 2x8", "-o/--normalized_dim must be at most 1"),
        ("layernorm -m 2", "-m/--mode"),
        ("layernorm -e -1", "-e/--eps"),
        ("groupnorm -g 5", "must divide the channels"),
        ("groupnorm --activ_mode 6", "power cannot be fused"),
        (f"{LOG} groupnorm -g 1", "lacks -n/--batchsize"),
        ("reduce -R 4", "different dimensions"),
        ("reduce -D 2,,3", "-D/--DimLengths"),
        ("reduce -D 1,1,1,1,1,1,1,1,1", "1 to 8 lengths"),
        ("reduce -I 1", "have indices"),
        ("reduce -F 0 -A 2", "blended"),
        ("reducefp16 -C 0", "always reduced in fp32"),
        ("reducecalculation -N 1", "NaN as 0"),
        ("reduceextreme -O 0", "-O/--ReduceExtremeOp"),
        ("tensorop --other 1x3x1x1", "two tensors"),
        ("tensorop -o 2 --other 3x1", "as many dimensions"),
        ("tensorop -o 2 -n 1 --other 2x3x1x1", "must be 1 or that of x"),
        ("dropout -p 1.5", "from 0 to 1"),
        ("dropout -l 7", "XORWOW"),
        (f"{LOG} dropout -F 1 -d 4 -e 0 -l 0 -m 0 -p 0.5", "rank"),
    ],
)
def test_a_refusal_names_its_cause(line, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        problems_in(line)


@given(data=st.data())
def test_any_flags_give_problems_or_a_usage_error(data):
    name, *words = data.draw(st.sampled_from([line.removeprefix(LOG) for line, _ in MEANINGS[:-1]])).split()
    junk = ["", "0", "1", "2", "-1", "1e99", "nan", "x", "\N{SUPERSCRIPT TWO}", "2x3", "2,3", "2x3x4,1x0x1", "9" * 19]
    flags = [flag.spellings[0] for flag in BASES.get(name, BASES["reduce"]).flags]
    for pair in data.draw(st.lists(st.tuples(st.sampled_from(flags), st.sampled_from(junk)), min_size=1, max_size=2)):
        words += pair
    try:
        problems = problems_in(shlex.join([name, *words]))
    except UsageError:
        return
    assert [parse_problem(str(problem)) for problem in problems] == problems


@pytest.mark.parametrize(
    ("line", "timing", "verdict"),
    [
        ("poolfp16 -W 2x4x5x6 -F 2", "Time Backward Pooling", r"Backward Pooling Verifies on CPU and GPU \(#\)"),
        (f"activ {SMALL} -F 1", "Avg Time Forward Activation", "Forward Activation Verifies on CPU and GPU"),
        (f"softmax {SMALL} -F 1 -A 2", "Time Forward Softmax", r"Forward Softmax Verifies on CPU and GPU \(err=#\)"),
        (
            "layernorm -X 4x8 -o 1",
            "Time Forward LayerNorm",
            r"Forward LayerNorm Verifies OK on .PU reference \(# < #\)",
        ),
        ("reduce -D 4,5,6", "Time Reduction", r"ReduceTensor\(\) Verifies on CPU and GPU \(err=#\)"),
        (f"tensorop {SMALL}", "Min Time Tensor Op", "Tensor Op verifies on CPU and GPU"),
        ("dropout -F 1", "Time Forward Dropout.", r"Forward Dropout Verifies on CPU and GPU \(#\)"),
    ],
)
def test_the_lines_that_scripts_look_for(command, line, timing, verdict):
    out = command(f"{line} -t 1 -i 1")
    assert re.search(rf"^GPU Kernel {timing} Elapsed: \d+\.\d{{6}} ms$", out, re.M)
    assert re.fullmatch(verdict.replace("#", "[-+.e0-9]+"), out.splitlines()[-1])


def test_the_stats_row_counts_the_bytes(command):
    assert "\nstats: bwd-activ, 1920, 960, " in command(f"activ {SMALL} -F 2 -t 1 -i 1")


@pytest.mark.parametrize(
    ("line", "primitive", "scalars"),
    [
        (f"lrn {SMALL} -A 0.25 -B 0.5 -K 2", "lrn", [0.25, 0.5, 2]),
        (f"softmax {SMALL} -A 2 -B 3", "softmax", [2, 3]),
        ("t5layernorm -X 2x8 -e 0.125", "norm", [0.125]),
        ("dropout -p 0.75", "dropout", [0.75, 4]),
        (f"tensorop {SMALL} -o 3 -A 2 -B 3 -G 4", "tensor_op", [2, 3, 4]),
    ],
)
def test_the_reported_run_has_the_flags_numbers(command, plant, line, primitive, scalars):
    calls = []

    class Watched(type(solver(f"{primitive}.composed.fwd"))):
        def plan(self, problem, device, config):
            plan = super().plan(problem, device, config)

            def run(inputs, outputs, workspace):
                calls.append(list(inputs[len(problem.inputs) :]))
                return plan.run(inputs, outputs, workspace)

            return replace(plan, run=run)

    watched = plant(Watched(f"{primitive}.planted.fwd", "fwd"))
    (result,) = command(f"{line} -F 1 -S {watched} -i 1 --json --device cpu")
    assert (result["verified"], calls[-1]) == (True, scalars)


def test_a_number_that_overflows_fails_its_run_but_bars_no_solver(command):
    line = f"tensoropfp16 {SMALL} -i 1 --json"
    (failed,) = command(f"{line} -v 1e9", status=1)
    assert "infinity" in failed["reason"]
    assert failed["solver"] in [result["solver"] for result in command(f"solutions {line}")]


def test_help_lists_every_command_and_its_flags(command):
    usage = command("--help")
    for name in {line.split()[0] for line, _ in MEANINGS} & {name for name in BASES if "fp" not in name}:
        assert re.search(rf"\b{name},", usage)
        assert "-F --forw" in command(f"{name} --help")


def test_the_documented_commands_parse():
    lines = re.findall(r"^solvent .*", (ROOT / "docs" / "driver-primitives.md").read_text(), re.M)
    assert lines
    assert all(map(problems_in, lines))
