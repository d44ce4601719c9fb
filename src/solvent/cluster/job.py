"""The client's settings, as text, and how a worker takes them on."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from solvent.core import options, text_files, workarounds
from solvent.core.options import Options
from solvent.errors import UsageError
from solvent.runtime import environment, storage

_OF_THE_MACHINE = ("SOLVENT_CACHE_DIR", "SOLVENT_SETTINGS", "SOLVENT_LOG_LEVEL", "SOLVENT_LOG_CALLS")
_SHARED_FOLDERS = ("kernels", "checks")


@dataclass(frozen=True)
class ClusterJob:
    version: str
    settings: Options
    variables: dict[str, str]
    settings_file: str
    """The text of the client's settings file."""
    vendor_searches: bool
    timeout: float | None
    kind: str = "cuda"
    topic: str = ""
    """The dask topic on which the worker reports."""
    name: str = ""
    """Signs the worker's reports, and names its queue of requests."""
    workers_on_host: int = 1
    threads: int | None = None
    """The worker's CPU threads, given only where the client has shared out the cores."""

    @classmethod
    def here(cls, settings: Options, timeout: float | None) -> ClusterJob:
        workarounds.workarounds()  # a mistake in the file is reported once, under its own name
        path = workarounds.settings_file()
        text = text_files.read(path) if path else ""
        return cls(version(), settings, _variables(), text, torch.backends.cudnn.benchmark, timeout)

    def text(self) -> str:
        return json.dumps(asdict(self) | {"settings": self.settings._asdict()})

    @classmethod
    def parse(cls, text: str) -> ClusterJob:
        data = json.loads(text)
        if data["version"] != version():
            raise UsageError(f"it has Solvent {version()}, and the client has {data['version']}")
        return cls(**data | {"settings": Options.from_json(data["settings"])})

    @contextmanager
    def applied(self, scratch: Path, sharers: int) -> Iterator[None]:
        """Makes this process, and those it starts, choose as the client would. `sharers` workers share its cores.

        Records go to `scratch`, so the client's are the only ones that count, even if both use one cache folder.
        """
        (scratch / "settings.toml").write_text(self.settings_file, encoding="utf-8")
        for name in _SHARED_FOLDERS:
            _link(scratch / name)
        own = {
            "SOLVENT_CACHE_DIR": str(scratch),
            "SOLVENT_SETTINGS": str(scratch / "settings.toml"),
            "LOCAL_WORLD_SIZE": str(sharers),  # as under torchrun, it divides the compilers
            "MALLOC_TRIM_THRESHOLD_": None,  # dask's nanny sets it, and it slows every large allocation
        }
        with ExitStack() as stack:
            stack.enter_context(_environment(dict.fromkeys(_variables()) | self.variables | own))
            stack.enter_context(options.applied(self.settings))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = self.vendor_searches
            yield


@functools.cache
def version() -> str:
    """Solvent's version with a hash of the source, because installs from git share a number."""
    package = sys.modules["solvent"]
    files = sorted(Path(package.__path__[0]).rglob("*.py"))
    return f"{package.__version__} ({storage.digest(*(file.read_text(encoding='utf-8') for file in files))[:8]})"


def _variables() -> dict[str, str]:
    """The variables that bear on a choice: Solvent's own, and their aliases."""
    own = (name for name in os.environ if name.startswith("SOLVENT_") and name not in _OF_THE_MACHINE)
    aliases = (s.origin.partition("=")[0] for name, s in environment.aliases().items() if name not in _OF_THE_MACHINE)
    return {name: os.environ[name] for name in (*own, *aliases)}


def _link(link: Path) -> None:
    """Links to the folder of that name in the worker's own cache, if that is writable."""
    for folder in (place / link.name for place in storage.places(create=True)):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                link.symlink_to(folder)
                return


@contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    def change(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    change(changes)
    try:
        yield
    finally:
        change(before)
