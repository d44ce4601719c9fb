"""Starts a dask cluster on this machine, or joins one."""

from __future__ import annotations

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch
from distributed import Client, LocalCluster

from solvent.errors import SolventError, UsageError
from solvent.runtime.compiler import usable_cores
from solvent.runtime.device import named

_HOST = "127.0.0.1"
_CONNECT_SECONDS = 10.0
_LOGGERS = ("distributed", "distributed.client", "distributed.gc")
"""The loggers to which dask gives a level."""
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):(?P<port>[0-9]{1,5})")


@dataclass(frozen=True)
class Cluster:
    client: Client
    kind: str
    """The kind of device to tune on: cuda or cpu."""
    processes: Sequence[subprocess.Popen[bytes]] = ()
    """The nannies of its workers, if this process started them."""
    threads: int | None = None


@contextmanager
def joined(address: object, device: str | None, wait: float | None) -> Iterator[Cluster]:
    match = isinstance(address, str) and _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match["port"]) < 2**16:
        raise UsageError(f"the scheduler's address must be like tcp://HOST:8786, not {address!r}")
    if device not in (None, "cpu", "cuda"):
        raise UsageError(f"with a scheduler the device must be cpu or cuda, not {device!r}: each worker finds its own")
    with _quietly():
        try:
            seconds = min(wait or _CONNECT_SECONDS, _CONNECT_SECONDS)
            client = Client(match[0], timeout=seconds, set_as_default=False)
        except Exception as error:  # what answers may be no scheduler, or want certificates
            raise SolventError(f"no dask scheduler answers at {address}: {error or type(error).__name__}") from None
        with client:
            yield Cluster(client, device or "cuda")


@contextmanager
def started(workers: int, device: str | None) -> Iterator[Cluster]:
    """Starts a local cluster, in which everything listens on loopback only."""
    places = _places(workers, device)
    threads = max(1, min(torch.get_num_threads(), usable_cores() // workers))
    with _quietly(), ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="solvent-", ignore_cleanup_errors=True))
        cluster = LocalCluster(
            n_workers=0,
            processes=True,
            host=_HOST,
            dashboard_address=f"{_HOST}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=False,
        )
        address = stack.enter_context(cluster).scheduler_address
        processes = []
        for variables in places:
            processes.append(stack.enter_context(_start_worker(address, folder, variables)))
            stack.callback(_kill, processes[-1])
        client = stack.enter_context(Client(address, set_as_default=False))
        yield Cluster(client, "cpu" if device == "cpu" else "cuda", processes, threads)


def _places(workers: int, device: str | None) -> list[dict[str, str]]:
    """For each worker, the variables that show it its own GPU only."""
    if type(workers) is not int or workers < 1:
        raise UsageError(f"workers must be a positive whole number, not {workers!r}")
    if device not in (None, "cpu", "cuda"):
        indices = [named(device).torch_device.index]
    else:
        indices = list(range(usable_cores() if device == "cpu" else torch.cuda.device_count()))
    if workers > len(indices):
        unit = "core" if device == "cpu" else "GPU"
        hint = "; --device cpu tunes for the CPU" * (not indices)
        raise UsageError(f"each worker needs a {unit} of its own: {workers} asked for, {len(indices)} available{hint}")
    if device == "cpu":
        return [{}] * workers
    # HIP reads the first of these that is set, and counts within ROCR_VISIBLE_DEVICES, which therefore stays.
    names = ["HIP_VISIBLE_DEVICES"] * bool(torch.version.hip) + ["CUDA_VISIBLE_DEVICES"]
    visible = next(filter(None, map(os.environ.get, names)), None)
    return [dict.fromkeys(names, visible.split(",")[i].strip() if visible else str(i)) for i in indices[:workers]]


def _start_worker(address: str, folder: str, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Runs `dask worker`. A nanny in this process would run the user's script again, and change its variables."""
    flags = ["--host", _HOST, "--no-dashboard", "--dashboard-address", f"{_HOST}:0", "--nthreads", "1"]
    flags += ["--memory-limit", "0", "--death-timeout", "60", "--local-directory", folder]
    own = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "DASK_LOGGING": repr(dict.fromkeys(_LOGGERS, "info" if _is_debugging() else "critical")),
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "distributed.cli.dask_worker", address, *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=os.environ | own | variables,
        start_new_session=True,  # Ctrl-C is for this process to handle
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kills a worker, which holds nothing that needs saving, with the processes that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _is_debugging() -> bool:
    return logging.getLogger("solvent").isEnabledFor(logging.DEBUG)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences dask, which logs tracebacks for events that Solvent expects and reports itself."""
    with ExitStack() as stack, warnings.catch_warnings():
        for logger in () if _is_debugging() else map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        warnings.filterwarnings("ignore", module="distributed")
        yield
