"""Tells why PyTorch sees no GPU on a machine that has one."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import torch

_ROOT = Path("/")
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD"}
_PCI_CLASSES = ("0x03", "0x12")
"""Display controllers, and accelerators such as the MI300."""
_DRIVER_FILES = {"NVIDIA": "dev/nvidiactl", "AMD": "dev/kfd"}
_PLATFORMS = {"NVIDIA": "CUDA", "AMD": "ROCm"}
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def explanation() -> str | None:
    """Why PyTorch sees no GPU. None if it sees one, or there is none."""
    if torch.cuda.is_available() or not (makers := _makers()):
        return None
    built_for = "AMD" if torch.version.hip else "NVIDIA" if torch.version.cuda else None
    maker = built_for if built_for in makers else makers[0]
    driver = _ROOT / _DRIVER_FILES[maker]
    if maker != built_for:
        build = _PLATFORMS[built_for] if built_for else "CPU"
        cause = f"it is a {build} build. Install a {_PLATFORMS[maker]} build, or give make its TORCH_INDEX"
    elif hiding := [f"{name} is {os.environ[name]!r}" for name in _VARIABLES if name in os.environ]:
        cause = " and ".join(hiding)
    elif not os.access(driver, os.R_OK | os.W_OK):
        cause = f"{driver} is missing, or is closed to this user"
    else:
        cause = "the driver may be too old for this build, or the GPU unsupported"
    return f"an {maker} GPU is present, but PyTorch {torch.__version__} cannot see it: {cause}"


def _makers() -> list[str]:
    """The makers of this machine's GPUs. A container may show only the driver, and a bare machine only the bus."""
    found = {maker for maker, name in _DRIVER_FILES.items() if os.path.exists(_ROOT / name)}
    with suppress(OSError):
        for card in (_ROOT / "sys/bus/pci/devices").iterdir():
            if (card / "class").read_text().startswith(_PCI_CLASSES):
                found.add(_PCI_VENDORS.get((card / "vendor").read_text().strip(), ""))
    return [maker for maker in _DRIVER_FILES if maker in found]
