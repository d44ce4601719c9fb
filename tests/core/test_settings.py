"""Switches, workarounds, MIOpen's variables, and the diagnostics."""

import logging

import pytest
import torch
from support.helpers import DEVICE, PROBLEM, Planted, Sized, chosen, run_python, solver, store

import solvent
from solvent.core.heuristics.candidates import why_excluded
from solvent.core.options import CURRENT, Options, resolved
from solvent.core.registry import parse_problem
from solvent.runtime import storage


def reason(name, problem=PROBLEM):
    return why_excluded(solver(f"conv.{name}"), problem, DEVICE, CURRENT.get())


@pytest.fixture
def variables(monkeypatch):
    def assign(text):
        for assignment in text.split():
            monkeypatch.setenv(*assignment.split("="))

    return assign


@pytest.fixture
def settings(tmp_path, monkeypatch):
    def write(text, **how):
        (path := tmp_path / "settings.toml").write_text(text, **how)
        monkeypatch.setenv("SOLVENT_SETTINGS", str(path))

    return write


WORKAROUND = '[[workaround]]\nname = "bad-image"\nreason = "it was wrong"\n'


@pytest.mark.parametrize(
    ("text", "is_on"),
    [
        ("MIOPEN_DEBUG_CONV_GEMM=Disabled", False),
        ("MIOPEN_DEBUG_CONV_GEMM=0 SOLVENT_CONV=1", True),
        ("MIOPEN_DEBUG_CONV_GEMM=1 SOLVENT_CONV=0", False),
        ("MIOPEN_DEBUG_CONV_GEMM=2 MIOPEN_DEBUG_CONV_IMPLICIT_GEMM=0 MIOPEN_DEBUG_CONV_FFT=0", True),
        ("MIOPEN_DEBUG_FIND_ONLY_SOLVER=conv.vendor.fwd;85", False),
        ("MIOPEN_DEBUG_FIND_ONLY_SOLVER=conv.vendor.fwd;conv.gemm.fwd", True),
        ("MIOPEN_DEBUG_FIND_ONLY_SOLVER=conv.vendor.bwd", True),
        ("MIOPEN_DEBUG_FIND_ONLY_SOLVER=ConvDirectNaiveConvFwd", True),
    ],
)
def test_miopens_switches_rank_below_ours(variables, text, is_on):
    variables(text)
    assert reason("gemm.fwd") is None if is_on else "switched off by" in reason("gemm.fwd")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("MIOPEN_FIND_MODE=5", {"find_mode": "hybrid"}),
        ("MIOPEN_FIND_MODE=Normal MIOPEN_FIND_ENFORCE=4", {"find_mode": "normal", "find_enforce": "search_update"}),
        ("MIOPEN_FIND_MODE=1 MIOPEN_FIND_ENFORCE=SEARCH SOLVENT_FIND_MODE=fast", {}),
        ("MIOPEN_FIND_MODE=99 MIOPEN_FIND_ENFORCE=x MIOPEN_CHECK_NUMERICS=x MIOPEN_ENABLE_LOGGING_CMD=2", {}),
        ("MIOPEN_CHECK_NUMERICS=0x02 MIOPEN_ENABLE_LOGGING_CMD=on", {"check_numerics": "warn", "log_calls": True}),
        ("MIOPEN_CHECK_NUMERICS=010", {"check_numerics": "raise"}),
        ("MIOPEN_CHECK_NUMERICS=4 SOLVENT_CHECK_NUMERICS=0", {}),
    ],
)
def test_miopens_other_variables(variables, text, expected):
    variables(text)
    assert resolved(Options()) == Options("fast", None, (), "none", "off", False)._replace(**expected)


def test_miopens_user_db_path_gives_a_subfolder(monkeypatch, tmp_path, cache):
    monkeypatch.setenv("MIOPEN_USER_DB_PATH", str(tmp_path))
    assert storage.cache_directory() == cache
    monkeypatch.delenv("SOLVENT_CACHE_DIR")
    assert storage.cache_directory() == tmp_path / "solvent"


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("SOLVENT_CONV_GEMM=flase", "false"),
        ("SOLVENT_FIND_MODE=hybird", "hybrid"),
        ("SOLVENT_FIND_ENFORCE=serch", "search"),
    ],
)
def test_a_bad_value_names_the_nearest(variables, text, hint):
    variables(text)
    with pytest.raises(ValueError, match=f"{text.partition('=')[0]}.*the nearest is {hint}"):
        chosen()


def test_an_unknown_variable_warns_once_with_the_nearest(variables, caplog):
    variables("SOLVENT_CONV_GEM=0")
    assert chosen() == chosen()
    assert caplog.messages == ["SOLVENT_CONV_GEM is not a variable of Solvent; the nearest is SOLVENT_CONV_GEMM"]


@pytest.mark.parametrize(
    ("scope", "text", "applies"),
    [
        ("", "", True),
        ("", "SOLVENT_CONV_GEMM=1", False),
        ("", "SOLVENT_CONV_GEMM_FWD=1", False),
        ("", "MIOPEN_DEBUG_CONV_GEMM=1", False),
        ("", "SOLVENT_CONV_GEMM_BWD=1", True),
        ('devices = ["cpu", "cuda"]\ntorch = "2.*"\nproblems = ["conv fwd fp32 * w=*x3x3 *"]', "", True),
        ('devices = ["gfx906"]', "", False),
        ('torch = ["1.*"]', "", False),
        ('triton = ["2.*"]', "", False),
        ('problems = ["* bf16 *"]', "", False),
    ],
)
def test_a_workaround_changes_only_a_default_and_only_where_it_says(settings, variables, scope, text, applies):
    settings(f'{WORKAROUND}solvers = ["conv.gemm.fwd"]\n{scope}', encoding="utf-8-sig", newline="\r\n")
    variables(text)
    expected = "switched off by the workaround 'bad-image' (it was wrong); SOLVENT_CONV_GEMM_FWD=1 cancels it"
    assert reason("gemm.fwd") == (expected if applies else None)
    assert reason("gemm.bwd", parse_problem("conv bwd fp32 x=2x3x6x6 w=4x3x3x3")) is None


def test_a_workaround_for_one_config_reaches_records_the_heuristic_and_find(settings, plant):
    sized = plant(Sized([1, 2]))
    settings(f'{WORKAROUND}solvers = ["{sized.id}:size=1"]')
    assert chosen() == (sized.id, "size=2", "heuristic")
    with solvent.options(find_mode="normal", solvers={"conv.gemm": False, "conv.igemm": False}):
        assert chosen() == (sized.id, "size=2", "find")
    store(sized, {"size=1": 0.001})
    assert chosen() == (sized.id, "size=2", "user-db")
    with solvent.options(solvers={sized.id: True}):
        assert chosen() == (sized.id, "size=1", "user-db")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[workaround]\n", "not valid TOML"),
        ("[[workarounds]]\n", "only \\[\\[workaround\\]\\] tables"),
        (f'{WORKAROUND}solvers = ["conv.gemm"]', "not a whole solver id"),
        (WORKAROUND, "workaround 1: solvers must be"),
        (f'{WORKAROUND}solvers = ["conv.gemm.fwd"]\ndevice = ["x"]', "the nearest is 'devices'"),
        (f'{WORKAROUND}solvers = ["conv.gemm.fwd"]\ntorch = 2.11', "torch must be a list of texts"),
    ],
)
def test_a_mistake_in_the_settings_file_is_named(settings, text, message):
    settings(text)
    with pytest.raises(ValueError, match=f"settings.toml.*{message}"):
        chosen()


def test_each_call_logs_a_line_that_replays_it(caplog, command):
    x, w = (torch.ones(spec.shape, device=DEVICE.torch_device, requires_grad=True) for spec in PROBLEM.inputs)
    with solvent.options(log_calls=True):
        for _ in range(2):
            y = solvent.functional.conv2d(x[:, :, 1:], w, w[:, 0, 0, 0], stride=2)
    y.sum().backward()
    lines = [record.getMessage() for record in caplog.records if record.name == "solvent.calls"]
    assert [line.split()[2] for line in lines] == ["fwd", "fwd", "bwd", "wrw", "bias"]
    for line in lines:
        (result,) = command(line.removeprefix("solvent ") + " --json")
        assert result["verified"]
        assert f"{result['problem']} -S {result['solver']}:{result['config']} " in line


def test_miopens_logging_variables_print_without_any_set_up():
    script = "import torch, solvent; solvent.functional.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))"
    lines = run_python("-c", script, MIOPEN_ENABLE_LOGGING_CMD="1", MIOPEN_LOG_LEVEL="5").stderr.splitlines()
    assert lines[0].endswith("by heuristic")
    assert lines[1].startswith("solvent: solvent conv fwd fp32 x=1x1x4 ")
    assert len(lines) == 2


def test_the_numerics_check_names_the_call_that_overflowed(caplog):
    x, w = torch.full((1, 2, 4), 100.0).to(DEVICE.torch_device, torch.float16), torch.ones(2, 2, 1)
    w = w.to(x)

    def network():
        return solvent.functional.conv1d(
            solvent.functional.conv1d(solvent.functional.conv1d(x, w), w * 999, stride=2), w
        )

    with (
        solvent.options(check_numerics=True),
        pytest.raises(solvent.SolventError, match=r"produced infinity.*stride=2"),
    ):
        network()
    with solvent.options(check_numerics="warn"), caplog.at_level(logging.WARNING):
        network(), network()
    produced, passed_on = caplog.messages
    assert "produced infinity from finite inputs" in produced
    assert "was given infinity in input 1" in passed_on


def test_doctor(command, settings, variables, cache):
    settings(f'{WORKAROUND}solvers = ["conv.gemm.1x1_wrw", "conv.gemm.patch_wrw"]')
    variables("SOLVENT_CONV_GEMM_PATCH_WRW=1 SOLVENT_VENDR=1")
    (report,) = command("doctor --json")
    assert command("doctor --json") == [report]  # so that two machines differ only where they differ
    assert (report["device"]["identity"], report["paths"]["writing_to"]) == (DEVICE.identity, str(cache))
    assert report["versions"]["torch"] == torch.__version__
    assert report["switches"]["conv.vendor.fwd"] == "off by SOLVENT_VENDOR=0"
    assert "patch_wrw (cancelled by SOLVENT_CONV_GEMM_PATCH_WRW=1)" in report["workarounds"]["bad-image"]
    assert set(report["self_test"].values()) == {"verified"}
    assert "the nearest is SOLVENT_VENDOR" in command("doctor")


def test_doctor_fails_on_a_wrong_solver(command, plant):
    plant(Planted(lambda run, inputs, outputs, workspace, calls: outputs[0].zero_()))
    assert "FAILED" in command("doctor", status=1)
