"""Without a GPU, kernels run in Triton's interpreter, which must be chosen before Triton is imported."""

import collections
import gc
import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

for variable in [name for name in os.environ if name.startswith(("SOLVENT_", "MIOPEN_")) and "CACHE_DIR" not in name]:
    del os.environ[variable]
os.environ["SOLVENT_SETTINGS"] = os.devnull
os.environ["SOLVENT_VENDOR"] = "0"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

# No shrinking: it is slow, and a failure prints a problem line that is small already.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=HealthCheck,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run all cases of the slow tests, as on a GPU")
    parser.addoption("--shard", type=shard, default="1/1", metavar="K/N", help="run only the Kth of N equal shares")


def shard(text):
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return number, count


def pytest_configure(config):
    # A variable, so that modules see it while they are imported, and so do the processes that tests start.
    os.environ["THOROUGH_TESTS"] = "1" if config.getoption("thorough") or torch.cuda.is_available() else ""
    # Kernels compiled by the tests stay out of the user's cache.
    os.environ.setdefault("SOLVENT_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "solvent"))
    from solvent.runtime import language

    if language.INTERPRETING:
        from support import (
            interpreted_launches,
            interpreter,
            interpreter_shortcuts,
            sm90_attention_emulator,
            sm90_emulator,
            warp_emulator,
        )

        interpreter.mend()
        interpreted_launches.install()
        interpreter_shortcuts.install()
        sm90_attention_emulator.install(sm90_emulator.install())
        warp_emulator.install()


def pytest_collection_modifyitems(config, items):
    from support.helpers import THOROUGH

    # Tests that wait or take long go first, so that no core is idle at the end.
    first = ("test_cluster.py", "test_kernels.py", "test_tuning.py", "test_verify.py")
    items.sort(key=lambda item: item.path.name not in first)
    # A sampled test keeps diagonals through its parameters, which spreads the share over their values.
    places = collections.defaultdict(dict)
    for item in items:
        if not THOROUGH and (marker := item.get_closest_marker("sampled")):
            values = [(places[item.function, name], repr(value)) for name, value in item.callspec.params.items()]
            if sum(seen.setdefault(value, len(seen)) for seen, value in values) % marker.args[0]:
                item.add_marker(pytest.mark.skip("needs --thorough"))
    # Neighbouring cases of a test stay together, as they tend to compile the same kernels.
    number, count = config.getoption("shard")
    is_mine = [place // 8 % count == number - 1 for place in range(len(items))]
    config.hook.pytest_deselected(items=[item for item, mine in zip(items, is_mine, strict=True) if not mine])
    items[:] = itertools.compress(items, is_mine)


def pytest_collection_finish():
    if not torch.cuda.is_available():  # a GPU has no room for tensors that linger
        from support import rare_collection  # noqa: F401
    gc.freeze()  # collections need not visit the modules again


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch, request):
    """Each test starts with no records and no choices. Only compiled kernels are shared."""
    from solvent.core.db import database
    from solvent.core.dispatch import selection
    from solvent.runtime import environment

    kernels = Path(os.environ["SOLVENT_CACHE_DIR"], "kernels").absolute()
    kernels.mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(kernels)
    monkeypatch.setenv("SOLVENT_CACHE_DIR", str(folder))
    if "shipped" not in request.fixturenames:
        monkeypatch.setattr(database, "_shipped_path", lambda *_: None)
    selection.forget()
    environment.warn_once.cache_clear()
    return folder


@pytest.fixture(autouse=True)
def _no_failed_pass(caplog):
    """`accelerate` runs a model as written if a pass raises, so a test that only compares results would not notice."""
    yield
    warnings = [each.getMessage() for each in caplog.get_records("call") if each.levelname == "WARNING"]
    assert not [each for each in warnings if " runs as written: " in each]


@pytest.fixture
def shipped():
    """Lets the test see the records shipped with Solvent."""


@pytest.fixture
def splitting(monkeypatch):
    """Batch norm's programs share channels even in small problems."""
    monkeypatch.setattr("solvent.ops.batch_norm.solvers.layout._ONE_LAUNCH_BYTES", 0)


@pytest.fixture
def large_programs(monkeypatch):
    """The interpreter's time goes by programs, whatever their size, so Winograd's kernels get few."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("solvent.ops.conv.solvers.transform.winograd_launches._WARPS", 64)


@pytest.fixture
def kernels(monkeypatch):
    """Calls run Triton kernels, in the interpreter if there is no GPU."""
    from support.helpers import KERNEL_DEVICE

    for module in ("ops.conv.selection", "ops.conv.bias_gradient", "framework.dispatch"):
        monkeypatch.setattr(f"solvent.{module}.describe", lambda _: KERNEL_DEVICE)


@pytest.fixture(params=["kernels", "compositions"])
def each_path(request, monkeypatch):
    """Runs a test on the kernels, and again on what the CPU uses."""
    from support.helpers import OP_PRIMITIVES

    others = ["BATCH_NORM_DIRECT", "FOLD_DIRECT", *(f"{name.upper()}_DIRECT" for name in OP_PRIMITIVES)]
    if request.param == "kernels":
        request.getfixturevalue("kernels")
        others = ["BATCH_NORM_PASSES", "FOLD_SLICES", *(f"{name.upper()}_COMPOSED" for name in OP_PRIMITIVES)]
    for name in ("BATCH_NORM_WAVE", *others):  # or they would quietly stand in for a solver that fails its first check
        monkeypatch.setenv(f"SOLVENT_{name}", "0")


@pytest.fixture
def everywhere(monkeypatch):
    """The layout pass expects a gain from channels last on any device, in any type."""
    monkeypatch.setattr("solvent.pytorch.passes.layout_costs.gains_from_channels_last", lambda *_: True)


@pytest.fixture
def always(everywhere, monkeypatch):
    """And copies cost it next to nothing."""
    monkeypatch.setattr("solvent.pytorch.passes.layout_costs._copy_cost", lambda *_: 1)


@pytest.fixture
def replays(monkeypatch):
    """Each graph that can be replayed is, in an emulator if there is no GPU. Lists the recording of each replay."""
    from support import cuda_graph_emulator

    from solvent.pytorch.cuda_graphs import policy
    from solvent.pytorch.cuda_graphs.recording import Recording

    if not torch.cuda.is_available():
        cuda_graph_emulator.install(monkeypatch)
    seen, replay = [], Recording.replay
    monkeypatch.setattr(policy, "_MIN_HOST_SHARE", 0)
    monkeypatch.setattr(Recording, "replay", lambda self, inputs: seen.append(self) or replay(self, inputs))
    return seen


@pytest.fixture
def command(capsys):
    """Runs `solvent`. Returns its JSON objects, its text, or after a mistake its complaint."""
    from solvent.cli.main import main

    def run(line, *more, status=0):
        assert main([*line.split(), *map(str, more)]) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        if status == 2:
            return err
        return [json.loads(record) for record in out.splitlines()] if "--json" in line else out

    return run


@pytest.fixture
def plant(monkeypatch):
    """Adds a solver to the registry for one test."""
    from solvent.core import registry

    def add(solver):
        registered = registry.solvers
        monkeypatch.setattr(registry, "solvers", lambda name: registered(name) + [solver] * solver.id.startswith(name))
        return solver

    return add


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    """New processes get the solver of `support/flaky_solver.py`, with these configs."""
    from support.helpers import ROOT

    (tmp_path / "sitecustomize.py").write_text("from support import rare_collection, flaky_solver\n")
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    )
    only_flaky = {"SOLVENT_CONV": "0", "SOLVENT_CONV_PLANTED": "1"}
    return lambda faults: {"FAULTS": faults, "FAULT_LOG": str(tmp_path / "log"), **only_flaky}
