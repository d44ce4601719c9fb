"""What kernels compile to, and how often."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import helpers
from support.helpers import MAIN_CHIPS, QUICK_COMPILING, THOROUGH, run_python, run_with_assembly

from solvent import functional
from solvent.core.heuristics.candidates import Rules, candidates
from solvent.core.options import Options
from solvent.core.registry import parse_problem
from solvent.core.solver import Solution
from solvent.runtime import compiler, device, indexing, language
from solvent.runtime.device import _describe_gpu

pytestmark = pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))

KERNELS = {
    "igemm_fprop_dgrad",
    "igemm_wgrad",
    "pack",
    "write_source",
    "reduce_split_k",
    "sum_pixels",
    "winograd_transform",
    "winograd_inverse",
}
KERNELS |= {"normalize", "transform", "differentiate", "propagate", "unfold_windows", "fold_windows"}
KERNELS |= {"export_moments", "merge_moments", "export_terms"}
KERNELS |= {
    "grouped_fprop_dgrad",
    "grouped_wgrad",
    "pool_windows",
    "unpool_cells",
    "unpool_elements",
    "softmax_rows",
    "lrn_elements",
}
KERNELS |= {"activate_elements", "activation_gradients", "prelu_gradients", "reduce_tiles", "reduce_gradient"}
KERNELS |= {"combine_elements", "choose_gradients", "drop_elements", "add_residual", "measure_rows", "combine_moments"}
KERNELS |= {"normalize_rows", "sum_rows", "combine_sums", "differentiate_rows", "sum_parameters"}
KERNELS |= {"fill_column", "adam_coefficients", "adam_update", "prepare_weights"}
KERNELS |= {"resample_taps", "resample_gradient", "sum_taps"}
KERNELS |= {"small_linear", "small_linear_gradients"}
KERNELS |= {"squeeze", "excite", "excite_gradients", "sum_samples", "squeeze_gradients"}
KERNELS |= {"ctc_normalizers", "ctc_recur", "ctc_meet", "ctc_reduce", "ctc_gradient"}
KERNELS |= {"attention_forward", "row_terms", "score_gradients", "operand_gradients", "mask_gradient"}
KERNELS |= {"rnn_step", "rnn_previous_states", "rnn_sum_rows"}
FROM_SM_90 = {"rnn_persistent", "rnn_cluster"}
TOEPLITZ = {"toeplitz_fprop_dgrad", "toeplitz_wgrad"}
ELEMENT_WISE = {
    "adam_update",
    "activate_elements",
    "activation_gradients",
    "combine_elements",
    "drop_elements",
    "normalize_rows",
}
MATRIX_INSTRUCTIONS = {
    "sm_80": "mma.sync",
    "sm_90": "wgmma",
    "sm_100": "tcgen05.mma",
    "gfx90a": "v_mfma",
    "gfx942": "v_mfma",
    "gfx950": "v_mfma",
    "gfx1030": "v_dot2",
    "gfx1100": "v_wmma",
    "gfx1201": "v_wmma",
}
MMA_INSTRUCTIONS = set(MATRIX_INSTRUCTIONS.values()) - {"v_dot2"}


@pytest.mark.parametrize("arch", MATRIX_INSTRUCTIONS)
def test_kernels_compile_and_fit_the_chip(arch):
    if cause := device.target(arch).why_no_kernels():
        pytest.skip(cause)
    result = run_with_assembly("compile_for.py", arch, **QUICK_COMPILING)
    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    kernels = {r["kernel"] for r in records}
    assert FROM_SM_90 & kernels == (FROM_SM_90 if arch == "sm_90" or (THOROUGH and arch == "sm_100") else set())
    assert "igemm_fprop_dgrad" in kernels
    assert (kernels >= TOEPLITZ) == (arch == "sm_90")
    if THOROUGH or arch in MAIN_CHIPS:
        assert kernels - FROM_SM_90 - TOEPLITZ == KERNELS
    assert any(".wave." in r["solver"] for r in records) == (arch in ("gfx1030", "gfx90a"))
    for record in records:
        assert record["shared"] <= device.target(arch).shared_bytes, record
        if arch.startswith("sm"):  # the bits of each parameter, in the PTX and as Solvent launches it
            assert record["plain"], record
            assert record["declared"] == record["passed"], record
            assert "atom" not in record["features"], record
            if re.match(r"batch_norm \w+ fp16", record["problem"]) and record["reads_first_tensor"]:
                assert record["wide_stores"], record
                if ":cl" in record["problem"] and record["kernel"] == "differentiate":
                    assert "cp.async" in record["features"], record
            if record["kernel"] in ("winograd_transform", *ELEMENT_WISE):
                assert record["wide_stores"], record
            if record["kernel"].startswith("resample") and ":cl" in record["problem"]:
                assert record["wide_stores"], record
            if record["kernel"] == "small_linear_gradients":  # with WGMMA, its bias gradient has a race
                assert "wgmma" not in record["features"], record
            if " tf32 " in record["problem"] and record["kernel"].startswith("igemm"):
                assert "tf32" in record["features"], record
        else:
            assert not {"tf32", "xf32"} & {*record["features"]}, record
            if record["kernel"].startswith("igemm") and "x512x256x256" not in record["problem"]:
                is_32_bit = record["problem"].split()[2] in ("fp32", "tf32")
                has_global_loads = is_32_bit and language.VERSION.startswith("3.6.")  # a limit of that compiler
                assert ("buffer_load" in record["features"]) != has_global_loads, record
        if ".wave." in record["solver"]:
            assert (record["lds"], record["uses_lds"]) == (0, False), record
        if record["kernel"].startswith("grouped") and " fp16 " in record["problem"]:
            uses_mma = ".grouped." in record["solver"] and arch != "gfx1030"
            assert bool(MMA_INSTRUCTIONS & {*record["features"]}) == uses_mma, record
            if (
                record["kernel"] == "grouped_fprop_dgrad"
                and arch.startswith("sm")
                and "x12x12" not in record["problem"]
            ):
                assert record["wide_stores"], record
            # On CUDA cores, a lane's values never leave its thread.
            assert uses_mma or record["kernel"] == "grouped_wgrad" or not record["shared"], record
        if record["kernel"].startswith("igemm") and "fp16 x=64x256" in record["problem"]:
            assert MATRIX_INSTRUCTIONS[arch] in record["features"], record
            assert "cp.async" in record["features"] or not arch.startswith("sm"), record


@pytest.mark.parametrize(
    ("line", "solver", "is_small"),
    [
        ("conv fwd fp16 x=1023x64x128x128:cl w=64x64x1x1", "conv.igemm.fwd", True),
        ("conv fwd fp16 x=1024x64x128x128:cl w=64x64x1x1", "conv.igemm.fwd", False),
        ("conv fwd fp16 x=600x64x128x128:cl w=128x64x1x1", "conv.igemm.fwd", False),  # only the result is large
        ("conv fwd fp32 x=2x8x4x4:536870912x16x4x1 w=8x8x1x1", "conv.igemm.fwd", False),  # a view with gaps
        ("conv fwd fp16 x=600x64x128x128 w=64x64x3x3 padding=1", "conv.igemm.fwd", True),
        ("activation fwd fp64 x=268435455 function=relu", "activation.direct.fwd", True),
        ("activation fwd fp64 x=268435456 function=relu", "activation.direct.fwd", False),
    ],
)
def test_buffer_loads_are_only_for_amd_chips_and_tensors_that_span_less_than_2_gib(line, solver, is_small):
    problem = parse_problem(line)
    for chip, expected in ((device.target("gfx942"), is_small), (device.target("sm_90"), False)):
        solution = Solution(problem, found := helpers.solver(solver), found.configs(problem, chip)[0])
        assert {specialization.buffer_loads for specialization in solution.specializations(chip)} == {expected}


KEYS = """
import sys
from solvent.core import registry
from solvent.runtime import device

chip, keys = device.target("sm_90"), {}
for name in sys.argv[1:]:
    problem = registry.parse_problem("conv fwd fp16 x=8x64x8x8 w=64x64x3x3")
    for launch in registry.solution(problem, chip, f"conv.igemm.{name}").plan(chip).launches:
        keys[launch.specialization.kernel.fn.__name__] = launch.specialization.kernel.cache_key
print(sorted(keys.items()))
"""


def test_a_kernels_place_in_the_disk_cache_does_not_depend_on_what_was_used_before():
    first, second = (run_python("-c", KEYS, *order).stdout for order in (("fwd", "packed_fwd"), ("packed_fwd", "fwd")))
    assert "igemm_fprop_dgrad" in first
    assert first == second


@pytest.mark.sampled(2)
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("layout", ["", ":cl"])
@pytest.mark.parametrize(
    "layer",
    [
        "x={n}x3x{h}x{w}{cl} w=64x3x7x7{cl} stride=2 padding=3",
        "x={n}x64x{h}x{w}{cl} w=64x64x3x3{cl} padding=1",
        "x={n}x128x{h}x{w}{cl} w=128x128x3x3{cl} stride=2 padding=1",
        "x={n}x256x{h}x{w}{cl} w=1024x256x1x1",
        "x={n}x256x{h}x{w}{cl} w=512x256x1x1 stride=2",
        "x={n}x20x{h}x{w}{cl} w=12x20x1x1",
        "x={n}x96x{h}x{w}{cl} w=96x1x7x7{cl} padding=3 groups=96",
        "x={n}x144x{h}x{w}{cl} w=144x1x3x3{cl} stride=2 padding=1 groups=144",
        "x={n}x128x{h}x{w}{cl} w=128x4x3x3{cl} padding=1 groups=32",
        "x={n}x3x{h}x{w}{cl} w=96x3x4x4{cl} stride=4",
    ],
)
def test_other_image_sizes_need_at_most_three_more_kernels(layer, layout, direction):
    h100 = device.target("sm_90", 132)

    def specializations(h, w):
        problem = parse_problem(f"conv {direction} fp16 {layer.format(n=8, h=h, w=w, cl=layout)}")
        return set(Rules(problem, h100, Options()).offered()[0].specializations(h100))

    each = [specializations(size, size + size % 5) for size in range(8, 311, 7)]
    assert all(each)
    assert len(set().union(*each)) - min(map(len, each)) <= 3


@pytest.mark.parametrize(
    "layer",
    [
        "batch_norm fwd fp16 x={n}x64x{h}x{w}{cl} scale=fp32 bias=fp32 running=fp32 saved",
        "batch_norm infer fp32 x={n}x3x{h}x{w}{cl} running=fp32",
        "batch_norm bwd bf16 x={n}x256x{h}x{w}{cl} scale=fp32 saved",
        "fold unfold fp16 x={n}x64x{h}x{w}{cl} kernel=3 padding=1",
        "fold unfold fp16 x={n}x3x{h}x{w}{cl} kernel=7 stride=4 padding=2",
        "fold fold fp16 x={n}x3x{h}x{w} kernel=7 stride=4 padding=2",
    ],
)
@pytest.mark.parametrize("layout", ["", ":cl"])
def test_memory_bound_kernels_serve_any_batch_and_image_size(layer, layout):
    h100, specializations = device.target("sm_90", 132), set()
    for step in range(150):
        size = 8 + step * 131 % 300
        problem = parse_problem(layer.format(n=1 + step * 7 % 50, h=size, w=size + step % 5, cl=layout))
        specializations.update(candidates(problem, h100, Options())[0].specializations(h100))
    assert 1 <= len(specializations) <= 4


def test_a_workspace_far_larger_than_the_tensors_needs_a_higher_limit():
    h100, problem = device.target("sm_90", 132), parse_problem("conv wrw fp16 x=2100x1x1048576 w=1x1x2")
    usual, raised = (
        max(solution.plan(h100).workspace_bytes for solution in candidates(problem, h100, settings))
        for settings in (Options(), Options(workspace_limit=2**50))
    )
    assert usual <= problem.data_bytes + 64 * 2**20 < raised


@pytest.mark.gpu
@pytest.mark.usefixtures("shipped")
def test_changing_sizes_compile_at_most_three_times():
    w = torch.randn(64, 3, 7, 7, device="cuda")
    functional.conv2d(torch.randn(1, 3, 500, 500, device="cuda"), w, None, 2, 3)
    before = compiler.compilations()
    for size in range(400, 600, 2):
        functional.conv2d(torch.randn(1, 3, size, 1000 - size + size % 3, device="cuda"), w, None, 2, 3)
    assert compiler.compilations() - before <= 3


@given(st.integers(1, 2**31 - 1) | st.integers(1, 300), st.integers(0, 2**31 - 1))
def test_division_by_a_reciprocal_is_exact(value, index):
    by = indexing.divisor(value)
    for n in (index, index // value * value, max(0, index // value * value - 1), 2**31 - 1):
        assert ((n * (by.magic % 2**32) >> 32) + n) % 2**32 >> by.shift == n // value


@pytest.mark.parametrize(("version", "cause"), [("3.5.1", "too old"), ("3.10.0+git1", "None"), ("4.0.0", "None")])
def test_only_an_old_triton_is_refused(version, cause):
    program = (
        f"import triton; triton.__version__ = {version!r}; import solvent.runtime.language as m; print(m.NO_GLUON)"
    )
    assert cause in run_python("-c", program).stdout


def test_a_gpu_without_kernels_is_told_why_once(monkeypatch, caplog):
    facts = SimpleNamespace(name="T4", major=7, minor=5, multi_processor_count=40, shared_memory_per_block_optin=2**16)
    facts.memory_clock_rate, facts.memory_bus_width = 5_001_000, 256
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(torch.version, "hip", None)
    for index in range(2):
        assert round(_describe_gpu.__wrapped__(index).bandwidth / 1e9) == 320
    assert caplog.messages == ["T4 gets none of Solvent's kernels: Triton kernels need sm_80 or later, not sm_75"]
