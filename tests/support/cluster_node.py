"""Forks a dask worker for each line of JSON on its input, and prints its pid. That spares each importing PyTorch.

A line holds the worker's flags and variables. GPUS names made-up GPUs; the CPU with THREADS threads stands in.
"""

import json
import os
import signal
import sys

import torch
from distributed.cli import dask_worker

import solvent
from solvent.cluster import (
    device_locks,
    worker_task,  # noqa: F401
)
from solvent.core import registry
from solvent.runtime.device import describe


def work(flags, variables):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.update(variables)
    torch.set_num_threads(int(variables.get("THREADS", 1)))
    solvent.__version__ = variables.get("VERSION", solvent.__version__)
    if "GPUS" in variables:
        device_locks.visible_devices = lambda kind: [
            device_locks.LockableDevice(describe("cpu"), [key]) for key in variables["GPUS"].split()
        ]
    if "OWN_NAMESPACE" in variables:  # as in a container, where others' locks cannot be seen
        device_locks._hold = lambda key: open(os.devnull)  # noqa: SIM115
    if "NO_SOLVENT" in variables:
        for name in [name for name in sys.modules if name.startswith("solvent")]:
            del sys.modules[name]
        sys.meta_path.insert(0, Absent)
    dask_worker.main(flags)


class Absent:
    @staticmethod
    def find_spec(name, *_):
        if name == "solvent":
            raise ModuleNotFoundError("No module named 'solvent'", name=name)


if __name__ == "__main__":
    registry.all_solvers()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (pid := os.fork()):
            try:
                work(*json.loads(line))
            finally:
                os._exit(0)
        print(pid, flush=True)
