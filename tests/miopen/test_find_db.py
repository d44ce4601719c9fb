"""The keys, times and names of MIOpen's find-db files."""

import pytest

from solvent.core.registry import parse_problem
from solvent.miopen import find_db
from solvent.miopen.logs import workload


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("6-4-4-3x3-4-8-7-2-1x1-2x2-1x1-0-NCHW-BF16-B", "bwd bf16 x=2x4x8x7 w=6x4x3x3 stride=2 padding=1"),
        ("6-4-4-3x3-4-8-8-2-1x1-2x2-1x1-0-NHWC-NCHW-NCHW-FP32-W_g2",
         "wrw fp32 x=2x4x8x8 w=6x2x3x3 y=2x6x4x4:cl stride=2 padding=1 groups=2"),
        ("4-5-8-8-1x3x3-6-5-6-4-2-0x0x0-1x1x1-1x1x2-0-NCDHW-FP32-F", "fwd fp32 x=2x4x5x8x8 w=6x4x1x3x3 dilation=1x1x2"),
        ("4-8-8-1x1-6-8-8-2-0x0-1x1-1x1-1-NHWC-FP16-F", "fwd fp16 x=2x4x8x8:cl w=6x4x1x1:cl bias=6"),
        ("4-8-8-1x1-6-8-8-2-0x0-1x1-1x1-0-NCHW-FP32-F_g2_cxTF32", "fwd tf32 x=2x4x8x8 w=6x2x1x1 groups=2"),
    ],
)  # fmt: skip
def test_find_db_keys(key, line):
    assert find_db.problem(key) == parse_problem(f"conv {line}")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("gfx90a68.HIP.fdb.txt", "gfx90a (104 CUs)"),
        ("gfx942130.HIP.3_3_0_.ufdb.txt.bz2", "gfx942 (304 CUs)"),
        ("gfx1030_36.OpenCL.fdb.txt", "gfx1030 (36 CUs)"),
        ("gfx1100.HIP.fdb.txt", "gfx1100"),
        ("copy.txt", None),
    ],
)
@pytest.mark.parametrize(
    "value",
    [
        "Slow:3.2,64,{0}GEMM;Unrun:-1,0,{0}FFT; Fury<2-3>:0.25, 0, {0}Winograd;Odd:nan,0,{0}Direct;",
        "{0}GEMM:gemm,3.9,97,rocBlas,<unused>;{0}Winograd:Fury<2-3>,0.25,0,{0}Winograd,<unused>",
    ],
)
def test_a_find_db_gives_its_best_time_and_device(name, device, value, tmp_path):
    key = "4-8-8-3x3-6-8-8-2-1x1-1x1-1x1-0-NCHW-FP16-F"
    (tmp_path / name).write_text(f"{key}={value.format('miopenConvolutionFwdAlgo')}\n")
    (item,) = workload.read([str(tmp_path / name)], pytest.fail)
    assert (item.recorded, item.count) == (workload.RecordedTime(0.00025, "Fury<2-3>", device), 1)
