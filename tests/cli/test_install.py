"""Which PyTorch `make` installs, and what a command says when PyTorch cannot see a GPU."""

import json
import subprocess
import sys
import venv

import pytest
import torch
from support.helpers import ROOT

from solvent.cli import unseen_gpus
from solvent.cli.common import chosen_device

# Runs the installer with a pip that only prints its arguments.
INSTALLER = f"""
import json, sys, venv
sys.path.append({str(ROOT / "tools")!r})
import install
create = venv.create
venv.create = lambda path, **_: create(path, symlinks=True)
install.pip = lambda *words: print(json.dumps(words), file=sys.stderr)
install.main("dev")
"""
TORCH = """
from types import SimpleNamespace
__version__, version = {release}, SimpleNamespace(cuda=None, hip={hip!r})
"""


@pytest.fixture
def install(tmp_path):
    """Returns pip's calls and the pins, given what the user's Python has."""
    venv.create(tmp_path / "user", symlinks=True)
    (packages,) = (tmp_path / "user").glob("lib/*/site-packages")
    (tmp_path / "constraints.txt").write_text("rich==15.0.0\ntorch==2.13.0\ntorchvision==0.28.0\ntriton==3.7.1\n")

    def run(has=(), release=(2, 12), hip="7.1", **variables):
        for name, version in dict(has).items():
            (info := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
            (package := packages / ("torch" if name == "torch" else "triton")).mkdir()
            (package / "__init__.py").write_text(TORCH.format(release=release, hip=hip))
        words = [tmp_path / "user" / "bin" / "python", "-B", "-c", INSTALLER]
        done = subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        pins = (tmp_path / ".venv" / "constraints.txt").read_text().split()
        return list(map(json.loads, done.stderr.splitlines())), pins

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="make is for Linux")
class TestMake:
    @pytest.mark.parametrize("triton", ["triton-rocm", "pytorch-triton-rocm", "triton"])
    def test_a_users_rocm_build_and_its_triton_stay(self, install, triton):
        (call,), pins = install({"torch": "2.12.0+rocm7.1", triton: "3.7.0+git1"})
        assert call[-1] == ".[dev]"
        assert pins == ["rich==15.0.0", "torch==2.12.0+rocm7.1", f"{triton}==3.7.0+git1"]

    def test_the_pinned_release_gets_the_pinned_torchvision(self, install):
        _, pins = install({"torch": "2.13.0+rocm7.1", "triton": "3.7.0+git1"})
        assert pins == ["rich==15.0.0", "torchvision==0.28.0", "torch==2.13.0+rocm7.1", "triton==3.7.0+git1"]

    @pytest.mark.parametrize(
        "found", [{}, {"has": {"torch": "2.12.0+cpu"}, "hip": None}, {"has": {"torch": "2.9.0"}, "release": (2, 9)}]
    )
    def test_without_a_supported_gpu_build_the_pinned_one_is_installed(self, install, found):
        (call,), pins = install(**found)
        assert call[-1] == ".[dev,triton]"
        assert {"torch==2.13.0", "triton==3.7.1"} < set(pins)

    def test_a_named_build_replaces_the_earlier_one_once(self, install):
        (removal, named, _), _ = install(TORCH="torch==2.12.0", TORCH_INDEX="file:///wheels")
        assert {"uninstall", "torch", "triton", "triton-rocm"} < set(removal)
        assert named == ["install", "torch==2.12.0", "--index-url", "file:///wheels"]
        assert len(install(TORCH="torch==2.12.0", TORCH_INDEX="file:///wheels")[0]) == 1


@pytest.mark.parametrize(
    ("files", "cuda", "hip", "hidden", "expected"),
    [
        ({"dev/kfd": ""}, "13.0", None, None, "an AMD GPU is present, but PyTorch"),
        ({"dev/kfd": ""}, "13.0", None, None, "it is a CUDA build. Install a ROCm build"),
        ({"dev/nvidiactl": ""}, None, None, None, "it is a CPU build. Install a CUDA build"),
        ({"dev/nvidiactl": "", "dev/kfd": ""}, None, "7.1", "-1", "HIP_VISIBLE_DEVICES is '-1'"),
        ({"dev/nvidiactl": ""}, "13.0", None, None, "the driver may be too old"),
        ({"class": "0x120000\n", "vendor": "0x1002\n"}, None, "7.1", None, "dev/kfd is missing"),
        ({"class": "0x040300\n", "vendor": "0x1002\n"}, "13.0", None, None, ""),  # a sound chip
        ({}, "13.0", None, None, ""),
    ],
)
def test_a_gpu_that_pytorch_cannot_see_is_named(files, cuda, hip, hidden, expected, tmp_path, monkeypatch, capsys):
    for name, text in files.items():
        path = tmp_path / (name if "/" in name else f"sys/bus/pci/devices/0/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    for name in unseen_gpus._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if hidden:
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", hidden)
    monkeypatch.setattr(unseen_gpus, "_ROOT", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    chosen_device("cpu")
    assert not capsys.readouterr().err
    assert chosen_device(None).name == "CPU"
    said = capsys.readouterr().err
    assert expected in said if expected else not said
