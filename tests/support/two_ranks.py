"""Runs a test file as two ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.helpers import INTERPRETED, python_command


def reports_of(script, folder):
    """For each rank, the failures by case, and what it printed."""
    kernels = Path(os.environ["SOLVENT_CACHE_DIR"], "kernels").absolute()
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    variables = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    variables |= {"SOLVENT_CACHE_DIR": str(folder), "TRITON_INTERPRET": str(int(INTERPRETED))}
    workers = []
    try:
        for rank in range(2):
            command, environment = python_command("-X", "faulthandler", script, rank, folder, **variables)
            (folder / f"{rank}.json").write_text("{}")
            with (folder / f"{rank}.log").open("w") as log:
                workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for worker in workers:
            worker.wait(900)
    finally:
        for worker in workers:
            worker.kill()
    return [(json.loads((folder / f"{r}.json").read_text()), (folder / f"{r}.log").read_text()) for r in range(2)]
