"""Logs, scripts, lists and find-db files are read as people keep them."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import random
import sqlite3
import sys
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import ROOT

import solvent
from solvent.cli.sources import read_problems
from solvent.core import text_files
from solvent.core.registry import parse_problem
from solvent.errors import UsageError
from solvent.miopen.logs import lines, warnings, workload

CORPUS = ROOT.parent / "shared" / "miopen" / "corpus.txt"
FLAGS = "-n 2 -c 4 -H 8 -W 8 -k 6 -y 3 -x 3 -p 1 -q 1 -u 1 -v 1 -l 1 -j 1 -m conv -g 1 -F 1 -t 1"
CONV = f"convfp16 {FLAGS}"
LINE = "conv fwd fp16 x=2x4x8x8 w=6x4x3x3 y=2x6x8x8 padding=1x1"
KEY = "4-8-8-3x3-6-8-8-2-1x1-1x1-1x1-0-NCHW-FP16-F"
DRIVER = f"./bin/MIOpenDriver {CONV}"
NORM = "bnorm -n 2 -c 4 -H 8 -W 8 -m 1"


def logged(command, function="LogCmdConvolution"):
    return f"MIOpen(HIP): Command [{function}] ./bin/MIOpenDriver {command}"


LOGGED = logged(CONV)
CALL = f"solvent: solvent {LINE} -S conv.gemm.fwd:kib=1 --device cpu"


def read_text(text):
    said = []
    reader = workload.Reader(said.append)
    reader.add_text(io.StringIO(text, newline=""), "file")
    return reader.finish(), said


def counts(text):
    items, said = read_text(text)
    assert not said
    return {str(item.problem): item.count for item in items}


@pytest.fixture
def read_file(tmp_path):
    def read(content):
        said = []
        (tmp_path / "file").write_bytes(content)
        return workload.read([str(tmp_path / "file")], said.append), said

    return read


PREFIXES = [
    "",
    "[rank3]: ",
    "[default0]:",
    "[1,0]<stderr>:",
    " 12: ",
    "trainer-1  | ",
    "#7 12.25 ",
    "2025-01-02T03:04:05.6789012Z ",
    "[2025-01-02 03:04:05,678] it's (rank 0) ",
    "\x1b[36m(Worker pid=71)\x1b[0m ",
    " 45%|####5     | 9/20 [00:01<00:02]",
    " 45%|\u2588\u2588 | 9/20\r",
    "python.exe : ",
    "44781 ",
]
ONCE = [
    *(prefix + LOGGED for prefix in PREFIXES),
    LOGGED.replace("):", ")   0.125:"),
    LOGGED.replace("./bin/MIOpenDriver", "MIOpenDriver.exe") + " -S 0",
    f"{LOGGED}Epoch 3: it's 45%",
    f"{LOGGED.removesuffix(' -t 1')}[rank1]: loss 0.3",
    json.dumps({"log": LOGGED + "\n", "stream": "stderr"}),
    f"miopenConvolutionForward: {DRIVER}",
    *(CONV, DRIVER, LINE, KEY, f"solvent {CONV} --device=cpu --json", f"python -m solvent {LINE}"),
    f"INFO:solvent.calls:solvent {LINE} -S conv.gemm.fwd:m=1,n=2 --device cuda:0[rank1]: step 2",
    f"MIOPEN_FIND_MODE=1 A='b c' /opt/rocm/bin/MIOpenDriver {CONV}",
    f"root@box:/src# {DRIVER}",
    *(f'"{DRIVER}",', f"'{DRIVER}'", f"`{DRIVER}`", f'"{CONV}"', f"({DRIVER})", f"out=$({DRIVER})"),
    f'bash -c "{DRIVER}" -x',
    f'& "C:\\Program Files\\AMD\\MIOpenDriver.exe" {CONV} *> log.txt',
    *(f"{name} {CONV}" for name in ("$DRIVER", '"${EXE}"', "%EXE%", "${D:-./MIOpenDriver}", "$(which MIOpenDriver)")),
    *(f"{DRIVER}{end}" for end in (" > a.log 2>&1", ">a", " 2>>'a b'", " | tee a", ";", " && ls", " &", " # -n 3")),
    *(f"{DRIVER} -n 3 {to} -n 2" for to in ('> "$A"/b', ">a_$(date +%s).log", "2> >(tee a)", ">`id -u`", ">| a\\ b")),
    *(f"{before}\\\n{DRIVER}" for before in ("export A=1 # x ", "cd C:\\logs")),
    f"{DRIVER} # was {DRIVER} -n 3",
    f"{DRIVER} -n 3 &>log -n 2 -i $ITERATIONS",
    f"{DRIVER} -# 0 -$ 0 -& 0 -^ 0 '-%' 0 -\\! 1",
    DRIVER.replace(" ", "\t"),
    DRIVER.replace("-m conv", "\"-m\" 'conv'"),
    DRIVER.replace(" -", "\xa0\u2013"),
    *(DRIVER.replace(" -", f" {mark}\r\n  -") for mark in "\\^`"),
    f"MIOPEN_FIND_MODE=1 \\\n./bin/MIOpenDriver \\ \n{CONV} \\\n",
    f"```sh\n{CONV}\n```",
    f"# a comment \\\n{DRIVER}",
    f"/ \\\n{LOGGED}",
    f"Traceback\n    ^\n{LOGGED}",
    f"\x1b[1m./bin/\x1b[01;31m\x1b[KMIOpenDriver\x1b[m\x1b[K {CONV}\x1b[0m",
    *(f"{start} -n 3 -S ConvBinWinoRxS<2-3> -n 2" for start in (CONV, DRIVER, LOGGED)),
    *(f"{LOGGED} -n 3 {more} -n 2" for more in ("--json", "--all --device=cuda:0", "-S a.b:c=1", "-! 3", "'-#' 1")),
    *(f"{LOGGED}\n{line}" for line in ("  --lr 0.1", "--verbose")),
    *(f"{DRIVER} -C $HOME/cache", f"{DRIVER} -m c'on'v", LINE.replace("fwd", "'fwd'")),
    *(f"| `{CONV}` | 0.1 |", f"1. {CONV}", f'echo "a # b"; {DRIVER}', f"{DRIVER} | grep 'MIOpenDriver conv -n 3'"),
    f"{CALL}\nsolvent: this call produced NaN from finite inputs: {CALL.removeprefix('solvent: ')}",
    f"\0\0\0\ufeff{CONV}",
    json.dumps({"problem": LINE, "solver": "conv.gemm.fwd", "reason": f"see solvent {CONV} -n 3"}),
]  # fmt: skip


@pytest.mark.parametrize("text", ONCE)
def test_a_command_is_found_among_its_decorations(text):
    assert counts(text) == {LINE: 1}


@pytest.mark.parametrize(
    "text",
    [
        *(LOGGED + prefix + LOGGED for prefix in ("", "[rank1]: ", "44781 ", "\r")),
        *(DRIVER + between + DRIVER for between in ("; ", " && ", "||", " > a.log & ", "")),
        f'"{DRIVER}", "{DRIVER}"',
        f"{CONV}; {DRIVER}",
        f"{DRIVER}\necho C:\\logs\\\n{DRIVER}",
        *(CALL * 2, LOGGED + CALL, json.dumps([CONV] * 2), f"[ 1.5] {DRIVER}\n" * 2, f"test 1: {DRIVER}\n" * 2),
        *(json.dumps({"problem": LINE, "count": count}) for count in (2, 2.0, "2")),
        json.dumps([{"count": 1, "problem": LINE}] * 2),
    ],
)
def test_a_line_may_hold_two_calls(text):
    assert counts(text) == {LINE: 2}


def test_only_calls_are_counted():
    find = logged(CONV, "LogCmdFindConvolution")
    named = [find, find, f'echo "running {DRIVER}"', KEY, *[json.dumps({"problem": LINE})] * 3, '{"speedup": 1.5}']
    assert counts("\n".join(named)) == {LINE: 1}
    assert counts("\n".join([*named, LOGGED, LOGGED, LOGGED])) == {LINE: 3}


def test_counts_from_uniq_are_kept():
    rows = [(999_999, CONV), (120, LOGGED), (7, logged(CONV, "LogCmdFindConvolution")), (3, LINE)]
    others = f"1234567 {LOGGED}\n   44  {DRIVER}\n    45\t{DRIVER}"  # a thread's id, `history`, `cat -n`
    (item,), said = read_text("".join(f"{count:7} {line}\n" for count, line in rows) + others)
    assert (item.count, "uniq -c" in said[0].text, any(r.is_fault for r in said)) == (999_999 + 126, True, False)


def test_items_come_in_order_with_their_first_place(tmp_path):
    (tmp_path / "a").write_text(f"\n{NORM}\n{CONV}\n")
    (tmp_path / "b").write_bytes(f"1%\r2%\r\n3%\r4%\r{LOGGED}\n5%\r{logged(CONV + ' -F 2')}\n".encode())
    (tmp_path / "c").write_bytes(f"\r\r{CONV} -F 4\r".encode())
    seen = []
    items = workload.read([str(tmp_path / name) for name in "abc"], pytest.fail, seen.append)
    places = [(item.problem.direction, item.count, Path(item.source).name, item.line) for item in items]
    assert places == [("fwd", 1, "a", 2), ("fwd", 2, "a", 3), ("bwd", 1, "b", 3), ("wrw", 1, "c", 3)]
    assert seen == [3, 6, 9]


NOISE = """\
MIOpen(HIP): Info2 [FindRecord] Looking for key 256-9-9-2x2-512-18-18-1-0x0-2x2-1x1-0-NCHW-FP16-B in file
MIOpen(HIP): MIOpenDriver Info2 [GetSolutions] 3
MIOpenDriver conv tests passed
solvent is loaded
solvent tune layers.txt --budget 5
pip install solvent numpy --upgrade
make MIOpenDriver -j 8
cp ./bin/MIOpenDriver $DESTINATION
cat -n $LOG
python train.py --model conv --lr 0.1 --epochs 3
docker run --name pool -p 80 -v data image
python bench.py conv --batch 32 --epochs 3
dropout 0.1
softmax
conv layers fp16
2025-01-02-03-04 Command [ls] finished
{"problem": "What is 1 + 1?"}
echo "MIOpenDriver conv -n $N"
true # ./bin/MIOpenDriver conv -n 3
REM MIOpenDriver.exe conv -n 3
"""


@pytest.mark.parametrize("start", [LOGGED, f"#!/bin/sh\n{DRIVER}", f"export A=1\n{DRIVER}", f"srun {DRIVER}"])
def test_other_text_is_skipped_in_logs_and_scripts(start):
    assert counts(f"{start}\n{NOISE}") == {LINE: 1}


@pytest.mark.parametrize("start", [CONV, DRIVER, LINE, KEY, f"{LOGGED}\n{CONV}"])
@pytest.mark.parametrize("slip", ["hello", "cnov -n 2", "MIOpenDrivr conv", "conv 2", "4-8-8-3-6", '{"problem": 1}'])
def test_other_text_is_a_fault_in_a_list(start, slip):
    items, said = read_text(f"{slip}\n{start}")
    assert ([str(item.problem) for item in items], [(each.line, each.is_fault) for each in said]) == (
        [LINE],
        [(1, True)],
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cnov -n 2 -c 3", "the nearest is conv"),
        ("solvent cnov -n 2", "the nearest is conv"),
        ("MIOpenDriver -n 2 -c 3", "needs a base"),
        (f"{DRIVER} -n two", "must be an integer"),
        (f"{DRIVER} -m 'conv", "no closing quotation"),
        (f'{DRIVER}" -n 3', "no closing quotation"),
        *((f"{DRIVER} {flags}", "needs a shell") for flags in ("-n $N", '-z "${MODE}"', "-n %N%", "$MORE", '"$@"')),
        *((command, "needs a shell") for command in ("$EXE conv$TYPE -n 2", "$DRIVER $ARGS", "MIOpenDriver %*")),
        *((f"{DRIVER} -i {value} -n 3", "never run") for value in ("$(touch ran)", "`touch ran`")),
        *(("run conv -n $N -c 3", "needs a shell"), ("run convint8 -n 2 -c 3", "int8 is not supported")),
        (f"./run.sh {CONV} -n two", "must be an integer"),
        ('RUN="./bin/MIOpenDriver conv"', "kept in a variable"),
        (f"{DRIVER}\n  -n 3 -c 8", "end it with a backslash"),
        (DRIVER + " -n 2" * 1000, "4,096 characters"),
        *((LOGGED[:end], "cut short") for end in (28, 45, 58, 70, 72, 75, 100, -10, -7)),
        (LOGGED[:100] + LOGGED, "cut short"),
        ("ropefp16 -n 4 -W 32 -H 32", "rope is not supported"),
        (logged("ctc  -a 0 -b 0", "LogCmdCTC"), "cut short"),
        (logged(f"convint8 {FLAGS}"), "int8 is not supported"),
        (f"{DRIVER} -m trans -g 4 -k 1", "multiply -k by -g"),
        (KEY.replace("FP16", "INT8INT8INT32"), "mixed types (INT8, INT8, INT32)"),
        (KEY.replace("FP16", "FP8"), "'FP8' is not supported"),
        (KEY.replace("NCHW", "NCHWc-NCHWc-NCHWc"), "'NCHWc' is not supported"),
        (f"{KEY}_g2_ciFP8_cwBF8", "casts"),
        (f"{KEY}_g4", "must divide"),
        (KEY.replace("6-8-8", "6-8-7"), "gives 8x8, not 8x7"),
        (KEY.replace("1x1-0", "0x0-0"), "dilation"),
        (KEY[:-7], "15 or 17 fields, not 13"),
    ],
)
def test_a_broken_command_is_a_fault_even_in_a_log(text, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    items, (warning,) = read_text(f"{LOGGED}\nstep 1\n{text}\nstep 2\n{LOGGED}\n")
    assert (warning.line, warning.is_fault, cause in warning.text) == (3 + text.count("\n"), True, True), warning
    assert ([str(item.problem) for item in items], list(tmp_path.iterdir())) == ([LINE], [])


POOL = "-M 0 --input 2x4x8x8,256x64x8x1 -y 2 -x 2 -p 0 -q 0 -v 2 -u 2 -m avg"


@pytest.mark.parametrize(
    ("text", "meaning", "note"),
    [
        (logged(f"{CONV} -m trans -g 2 -k 3"), f"{CONV} -m trans -g 2 -k 6", None),
        (logged(f"{CONV} -m trans -u 2"), f"{CONV} -m trans -u 2", "output padding"),
        (logged(f"{NORM} --forw 2 -b 0 -s 1"), f"{NORM} -F 2 -r 1", None),
        (logged(f"{NORM} --forw 2 -b 0 -r 1 --layout NCHW"), f"{NORM} -F 2 -r 1", None),
        (logged(f"{NORM} --forw 0 -b 1 -r 1 --layout NHWC7 "), f"{NORM} -b 1 -s 1 -L NHWC", None),
        (logged(f"{NORM} --forw 1 -b 0 -r 1".replace("-m", "-M")), f"{NORM} -s 1", None),
        (logged(f"{NORM} --forw 1 -b 0 -s 1 --layout NCHW"), f"{NORM} -s 1", "taken as written"),
        (logged(f"{NORM} -I 0 --forw 1 -b 0 -s 1 --layout NCHW"), f"{NORM} -s 1", None),
        (logged("bnormfp16 --forw 1 -b 0 --layout NCHW"), "bnormfp16 -F 1", "3.3 means the opposite"),
        (f"{NORM} --forw 2 -b 0 -s 1", f"{NORM} -F 2", "stands for -r 1"),
        (logged(f"??? {POOL} -F 1 -t 1"), f"poolbfp16 {POOL} -F 1", "taken as bf16"),
        (logged("layernormfp32 -n 2 -c 4 -W 8 -F 1 -m 0"), "layernorm -X 2x4x8 -o 2", "the last one"),
        (logged("tensorop -n 2 -c 4 -H 8 -W 8 -o 2"), "tensorop -n 2 -c 4 -H 8 -W 8 -o 2", "broadcasting"),
        (logged("CBAInferbfp16 -F 4 -W 8"), "CBAInferbfp16 -F 4 -W 8", "ReLU"),
        (f"./run.sh {CONV}", CONV, "'./run.sh' is taken for the driver"),
        *((f'RUN="{text}"', CONV, "kept in a variable") for text in (DRIVER, CONV)),
        (CALL.partition(" -S")[0], CONV, "may be cut short"),
        ("INFO: starting MIOpenDriver pool", "pool -F 0", "no flags"),
        (f"for i in 1 2; do\n  {DRIVER}\ndone", CONV, "loops are not followed"),
        (f"while true\ndo\n  {DRIVER}\ndone", CONV, "loops are not followed"),
        (f"./MIOpenDriver-6.2 {CONV}", CONV, "is taken for the driver"),
        (f"{KEY}=ConvAsm1x1U:1,16,1,64,2", CONV, "an entry is left out"),
        (json.dumps([{"problem": LINE, "count": 2}], indent=2), CONV, "one object a line"),
        (json.dumps({"problem": LINE, "count": None}), CONV, "no whole number"),
        ("pool # all defaults", "pool -F 0", None),
    ],
)
def test_what_a_line_leaves_open_is_noted(text, meaning, note):
    items, said = read_text(text)
    assert [item.problem for item in items] == lines.problems_in(meaning)
    assert [(each.is_fault, note in each.text) for each in said] == [(False, True)] * bool(note), said


def test_a_logged_backward_pooling_is_no_forward_call():
    step = f"{logged(f'pool {POOL} -F 1 -t 1')}\n{logged(f'pool {POOL} -F 0 -t 1')}\n"
    assert list(counts(step * 3).values()) == [3, 3]


@pytest.mark.parametrize("width", [60, 72, 80, 97, 120])
def test_powershell_wraps_its_errors(width, read_file):
    rows = [""]
    for word in f"python.exe : {LOGGED.replace('./bin/MIOpenDriver', 'MIOpenDriver.exe')}".split():
        if len(rows[-1] + word) >= max(width, 71 * (len(rows) == 1)):
            rows.append("")
        rows[-1] += f"{word} "
    record = (
        "At line:1 char:1\n+ .\\MIOpenDriver.exe conv -n 2 -c ...\n+ ~~~~\n    + CategoryInfo : (MIOpen(HIP): Co..."
    )
    items, said = read_file("\n".join([*rows, record, *rows]).replace("\n", "\r\n").encode("utf-16"))
    assert ([(str(item.problem), item.count, item.line) for item in items], said) == ([(LINE, 2, 1)], [])


def test_the_rest_of_another_ranks_line_is_not_joined():
    assert counts(f"{LOGGED}\n-k 64 -y 1 -x 1 -F 2 -t 1") == {LINE: 1}


PACKERS = [bytes, gzip.compress, bz2.compress, lzma.compress]


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_compression_are_told_by_content(pack, encoding, monkeypatch):
    content = pack(f"{CONV} \\\r\n -i 1 # caf\xe9\r\n{KEY}\r\n{LOGGED}\r\n".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    (item,) = workload.read(["-"], pytest.fail)
    assert not sys.stdin.closed
    assert (str(item.problem), item.count, item.source) == (LINE, 2, "standard input")


@pytest.mark.parametrize("pack", PACKERS[1:])
def test_a_damaged_archive_keeps_what_was_read(pack, read_file):
    whole, more = pack(f"{LOGGED}\n".encode() * 100), pack(f"{CONV} -n 2345\n".encode() * 2)
    (item, *_), (warning,) = read_file(whole + more[:-9])
    assert (item.count, warning.is_fault, "cut short; it was read up to line 10" in warning.text) == (100, True, True)
    items, (warning,) = read_file(whole[:20] + bytes(20) + whole[40:])
    assert (items, warning.is_fault, "damaged" in warning.text or "cut short" in warning.text) == ([], True, True)


def test_other_kinds_of_file_are_named(read_file, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("create table config (id)")
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive, tarfile.open(tmp_path / "tar", "w:gz") as tar:
        archive.writestr("log", LOGGED)
        tar.add(tmp_path / "db", "db")
    kinds = {name: (tmp_path / file).read_bytes() for name, file in (("SQLite", "db"), ("zip", "zip"), ("tar", "tar"))}
    kinds["compressed twice"] = gzip.compress(bz2.compress(CONV.encode()))
    kinds["perf-db"] = b"2x8x9x9x1x1x1x1x4x2x0x0x0x1x1x0x1x1x0x0x1xNCHWxFP16xB=ConvBinWinogradRxSf3x2:215\n" * 30
    kinds |= {"no problem": b"# nothing\n", "MIOPEN_ENABLE_LOGGING_CMD=1": b"step 1\n" * 30}
    for name, content in kinds.items():
        items, (warning,) = read_file(content)
        assert (items, warning.is_fault, name in warning.text) == ([], True, True), warning


def test_an_empty_file_beside_others_is_only_noted(tmp_path, caplog):
    (tmp_path / "empty").touch()
    assert read_problems([str(tmp_path / "empty"), CONV]) == ([parse_problem(LINE)], [])
    assert "holds no problem" in caplog.text


@st.composite
def layers(draw):
    """A driver's command, and the key that MIOpen gives it."""
    rank, groups, n = draw(st.sampled_from([2, 3])), draw(st.integers(1, 3)), draw(st.integers(1, 300))
    c, k = (groups * draw(st.integers(1, 40)) for _ in range(2))
    ranges = {"in": (13, 60), "fil": (1, 5), "pad": (0, 3), "conv_stride": (1, 4), "dilation": (1, 3)}
    axes = {name: [draw(st.integers(*bounds)) for _ in range(rank)] for name, bounds in ranges.items()}
    sizes = [(h + 2 * p - d * (r - 1) - 1) // s + 1 for h, r, p, s, d in zip(*axes.values(), strict=True)]
    layouts = [draw(st.sampled_from(["NCHW", "NHWC", "CHWN"] if rank == 2 else ["NCDHW", "NDHWC"])) for _ in range(3)]
    suffix, kind = draw(st.sampled_from([("", "FP32"), ("fp16", "FP16"), ("bfp16", "BF16")]))
    mask, letter = draw(st.sampled_from([(1, "F"), (2, "B"), (4, "W")]))
    flags = [f"--{name}_{a} {v}" for name in axes for a, v in zip("dhw"[-rank:], axes[name], strict=True)]
    flags += [f"--{name}_layout {layout}" for name, layout in zip(("in", "fil", "out"), layouts, strict=True)]
    command = f"conv{suffix} -n {n} -c {c} -k {k} -g {groups} --spatial_dim {rank} {' '.join(flags)} -F {mask} -t 1"
    order = 1 if letter == "F" else -1
    source, result = [(c, *axes["in"]), (k, *sizes)][::order]
    taps, *windows = ("x".join(map(str, axes[name])) for name in list(axes)[1:])
    named = layouts[:1] if all(layout.startswith("NC") for layout in layouts) else layouts[::order]
    fields = [*source, taps, *result, n, *windows, 0, *named, kind, letter + f"_g{groups}" * (groups > 1)]
    return command, "-".join(map(str, fields))


@given(layers(), st.sampled_from(PREFIXES), st.sampled_from([" ", "\t", "  ", " \\\n"]), st.sampled_from("\n\r"))
def test_every_form_of_a_layer_is_the_same_problem(layer, prefix, space, ending):
    command, key = layer
    (problem,) = lines.problems_in(command)
    forms = [prefix + logged(command), f"A=1 MIOpenDriver {command} 2>&1".replace(" ", space)]
    assert counts(ending.join(forms)) == counts(ending.join([str(problem), key, command])) == {str(problem): 2}


SEEDS = [*ONCE, *NOISE.splitlines(), *(ROOT / "tests" / "data" / "driver.txt").read_text().splitlines()]
JUNK = [*"-x=:;,\"'`$%\\^#&|()<>{}\r\n\0\x1b\x9b\u202e\xb2\u0663 0", "-1", "9" * 19, "9" * 5000, "nan", "1e999", " -F "]


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_mutated_lines_give_problems_or_messages(seed):
    generator, rows = random.Random(seed), []
    for text in generator.choices(SEEDS, k=150):
        for _ in range(generator.randint(1, 3)):
            at, other = generator.randrange(len(text) + 1), generator.choice(SEEDS)
            added = generator.choice([*JUNK, "", other[generator.randrange(len(other) + 1) :]])
            text = text[:at] + added + text[at + generator.choice([0, 0, 1, 3, 999]) :]
        rows.append(text)
        with contextlib.suppress(UsageError):
            lines.problems_in(text)
    items, said = read_text("\n".join(rows))
    assert all(parse_problem(str(item.problem)) == item.problem for item in items)
    assert all(warning.text.isprintable() and len(warning.text) <= 400 for warning in said)


def test_warnings_do_not_flood():
    _, said = read_text(f"{CONV} -n \x1b\x07\n" * 500 + f"{logged(CONV + ' -m trans -u 2')}\n" * 500)
    assert [warning.line for warning in said] == [*range(1, 11), 501, 0, 0]
    assert str(said[-2]) == "file: the fault of line 1 recurs on 490 more lines"
    _, said = read_text("".join(f"{CONV} -n x{i}\nhello{i}\n" for i in range(300)))
    assert (len(said), said[-1].text) == (warnings.MAX_WARNINGS + 1, "the faults of 400 more lines are not listed")


def test_limits(monkeypatch, read_file):
    monkeypatch.setattr(workload, "MAX_PROBLEMS", 2)
    long = "x" * text_files.MAX_LINE_LENGTH
    items, said = read_file(f"{CONV}\n{long} {DRIVER}\n{CONV} -F 7\n{CONV}".encode())
    assert ([item.count for item in items], [warning.line for warning in said]) == ([3, 1], [2, 3])
    assert ["characters" in said[0].text, "first 2 distinct" in said[1].text] == [True, True]


def test_memory_does_not_grow_with_the_log():
    def peak(count):
        reader = workload.Reader(lambda _: None)
        tracemalloc.start()
        reader.add_text((f"[{i}] {(LOGGED, 'step', LOGGED[:99])[i % 3]}\n" for i in range(count)), "file")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < peak(1000) + 100_000


def test_the_other_commands_read_the_same_files(tmp_path, command):
    (tmp_path / "db").write_bytes(bz2.compress(f"{KEY}=Gemm:1,0,miopenConvolutionFwdAlgoGEMM\n".encode()))
    assert LINE in command("bench --list --file", tmp_path / "db")
    assert lines.read(["step 1\n", LOGGED, f"{DRIVER} \\", "-F 1"], "given") == ([parse_problem(LINE)], [])
    with pytest.raises(solvent.SolventError, match="problems: it holds no problem"):
        solvent.tune(["step 1"] * 10)


@pytest.mark.skipif(not CORPUS.exists(), reason="needs MIOpen's model lists")
def test_miopens_model_lists():
    assert len(workload.read([str(CORPUS)], pytest.fail)) == 2510


@pytest.mark.parametrize("wrapped_at", [None, *range(3, 16)])
def test_adams_flags_that_are_digits(wrapped_at):
    words = "adam -d 10 -l 0.001 -1 0.9 -2 0.999 -e 1e-08 -W 0 -a 1 -m 1".split()  # noqa: SIM905
    parts = [words[:wrapped_at], words[wrapped_at:]] if wrapped_at else [words]
    text = "MIOpen(HIP): Command [LogCmdAdam] ./bin/MIOpenDriver " + "\n".join(map(" ".join, parts))
    assert counts(text) == {"adam step fp32 param=10 amsgrad maximize": 1}
