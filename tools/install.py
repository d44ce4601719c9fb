"""Installs this checkout into .venv for the Makefile, beside the PyTorch that the user names or has.

The argument lists Solvent's extras. TORCH names a requirement or a wheel, and TORCH_INDEX an index, for pip.
Without them, a GPU build that this Python can import is used where it lies, or else the pinned PyTorch is installed.
"""

import json
import os
import shlex
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

OLDEST_TORCH = (2, 11)
ENVIRONMENT = Path(".venv")
PYTHON = str(ENVIRONMENT / "bin" / "python")
PACKAGES = Path(sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)}))
LINK = PACKAGES / "users_pytorch.pth"
CHOICE = ENVIRONMENT / "pytorch-choice.txt"
# All of these but the first two install the package `triton`, so one would overwrite another.
BUILD = ("torch", "torchvision", "triton", "triton-rocm", "pytorch-triton-rocm")
PROBE = f"""
import importlib.metadata, importlib.util, json, os, torch
installed = {{str(each.name).lower().replace("_", "-") for each in importlib.metadata.distributions()}}
print(json.dumps({{
    "pins": {{name: importlib.metadata.version(name) for name in {BUILD} if name in installed}},
    "is_gpu_build": bool(torch.version.cuda or torch.version.hip),
    "is_supported": torch.__version__ >= {OLDEST_TORCH},
    "has_triton": bool(importlib.util.find_spec("triton")),
    "folder": os.path.dirname(torch.__path__[0]),
}}))
"""


def pytorch_of(python: str) -> dict | None:
    """None if it cannot import one."""
    probe = subprocess.run([python, "-W", "ignore", "-c", PROBE], capture_output=True, text=True, check=False)
    return None if probe.returncode else json.loads(probe.stdout.splitlines()[-1])


def pip(command: str, *words: str) -> None:
    # Python then compiles only the modules that are used. That pays unless it is told not to keep them.
    lazily = ["--no-compile"] * (command == "install" and not sys.dont_write_bytecode)
    if status := subprocess.call([PYTHON, "-m", "pip", command, "--quiet", *lazily, *words]):
        sys.exit(status)


def install_named(requirement: str, index: str) -> None:
    words = shlex.split(requirement or "torch torchvision") + ["--index-url", index] * bool(index)
    if not CHOICE.exists() or CHOICE.read_text() != shlex.join(words):
        CHOICE.unlink(missing_ok=True)
        LINK.unlink(missing_ok=True)
        pip("uninstall", "--quiet", "--yes", *BUILD)
        pip("install", *words)
        CHOICE.write_text(shlex.join(words))


def link_users_build() -> None:
    """Its folders come after the environment's own, and pip changes nothing in them."""
    found = pytorch_of(sys.executable)
    if not found or not found["is_gpu_build"]:
        return
    if not found["is_supported"]:
        print(f"The PyTorch in {found['folder']} is too old for Solvent, so the pinned one is installed", flush=True)
        return
    print(f"Using the PyTorch in {found['folder']}", flush=True)
    folders = [folder for folder in sys.path if folder in (found["folder"], site.USER_SITE, *site.getsitepackages())]
    LINK.write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in folders))


def main(extras: str) -> None:
    if not os.path.exists(PYTHON):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
    requirement, index = os.environ.get("TORCH", ""), os.environ.get("TORCH_INDEX", "")
    if requirement or index:
        (ENVIRONMENT / ".installed").unlink(missing_ok=True)  # the tests' packages must suit the new PyTorch
        install_named(requirement, index)
    elif not pytorch_of(PYTHON):
        link_users_build()

    pins = Path("constraints.txt").read_text().splitlines()
    if found := pytorch_of(PYTHON):  # it stays, with its Triton
        is_pinned_release = f"torch=={found['pins'].get('torch', '').partition('+')[0]}" in pins
        pins = [pin for pin in pins if pin.partition("==")[0] not in (found["pins"] if is_pinned_release else BUILD)]
        pins += [f"{name}=={version}" for name, version in found["pins"].items()]
    # A GPU build brings its own Triton. Without one, the tests need it for its interpreter.
    if not found or not (found["is_gpu_build"] or found["has_triton"]):
        extras += ",triton"
    (ENVIRONMENT / "constraints.txt").write_text("\n".join(pins))
    pip("install", "--constraint", str(ENVIRONMENT / "constraints.txt"), "--editable", f".[{extras}]")


if __name__ == "__main__":
    main(sys.argv[1])
