"""Revisions and check results: which edits keep them, and how stale records are counted and measured again."""

import gzip
import importlib
import itertools
import struct
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.helpers import CPU, DEVICE, H100, PROBLEM, Sized, chosen, run_python, solver, store

import solvent
from solvent.core import registry, text_files
from solvent.core.db import database, kernel_checks, staleness
from solvent.core.db.records import Entry, Record
from solvent.core.db.revision import UNPLANNED, _launcher, _revision, revision
from solvent.core.measure.find import Outcome, Trial, find
from solvent.core.solver import Config, Solution
from solvent.core.tuning import refresh
from solvent.ops.conv.solvers.im2col.workspace import Scratch
from solvent.runtime import code_digest, cuda_driver, dtypes, launch, precision, tensor_map, torch_internals

HELPERS = '''
from solvent.runtime.language import builtin, jit, tl

FACTOR = tl.constexpr(2)

@builtin
def width(_semantic=None):
    return 64

@jit
def doubled(value):
    """The callee."""
    return value * FACTOR
'''
SOLVER = """
from solvent.core.invoker import Plan
from solvent.core.solver import Solver
from solvent.runtime.language import jit, tl
from solvent.runtime.launch import Launch
from HELPERS import doubled, width

@jit
def kernel(x, y, count: tl.tensor):
    index = tl.program_id(0) * 64 + tl.arange(0, width())  # a comment
    tl.store(y + index, doubled(tl.load(x + index)), index < count)

class Example(Solver):
    def plan(self, problem, device, config):
        count = problem.y.numel
        launch = Launch(kernel, device, count // 64, [problem.x.pointer, problem.y.pointer], {"count": count}, warps=4)

        def run(inputs, outputs, workspace):
            launch(inputs[0], outputs[0])

        return Plan(run, launches=[launch])
"""
LARGER = registry.parse_problem("conv fwd fp32 x=4x3x6x6 w=4x3x3x3")
HARMLESS = {
    "a file move": {},
    "a comment": {"# a comment": "# another\n\n"},
    "a docstring": {"The callee.": "Twice the value."},
    "a type hint": {"count: tl.tensor": "count"},
    "names": {"doubled": "twice", "FACTOR": "SCALE", "index": "offsets", "kernel": "copy"},
    "an import": {
        "from HELPERS import doubled, width": "import HELPERS\nwidth = HELPERS.width",
        " doubled(tl": " HELPERS.doubled(tl",
    },
    "planning with the same result": {"count // 64": "count >> 6"},
}
MEANINGFUL = {
    "the kernel": {"index < count": "index <= count"},
    "a callee": {"value * FACTOR": "value + FACTOR"},
    "a builtin": {"return 64": "return 32"},
    "a constant": {"constexpr(2)": "constexpr(3)"},
    "a compile option": {"warps=4": "warps=8"},
    "the grid": {"count // 64": "count // 64 + 1"},
    "an argument": {'"count": count': '"count": count - 1'},
    "the tensors": {"inputs[0]": "inputs[1]"},
    "the workspace": {"Plan(run,": "Plan(run, 256,"},
}
_numbers = itertools.count()


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Imports the example solver from new files, with some text replaced, and returns its solution."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(edits, problem=PROBLEM):
        names = [f"revision_example_{next(_numbers)}" for _ in range(2)]
        for name, text in zip(names, (HELPERS, SOLVER), strict=True):
            for old, new in edits.items():
                text = text.replace(old, new)
            (tmp_path / f"{name}.py").write_text(text.replace("HELPERS", names[0]))
        importlib.invalidate_caches()
        solution = Solution(problem, importlib.import_module(names[1]).Example("conv.direct.example", "fwd"), Config())
        assert revision(solution, H100) != UNPLANNED
        return solution

    return load


@pytest.mark.parametrize("outcome", [Outcome.WRONG, Outcome.VERIFIED])
@pytest.mark.parametrize("edit", [*HARMLESS, *MEANINGFUL])
def test_only_an_edit_of_what_runs_ends_a_revision_and_a_check_result(edited, edit, outcome):
    before, after = edited({}), edited((HARMLESS | MEANINGFUL)[edit])
    kernel_checks.save_result(trial := Trial(before, outcome), H100)
    assert Entry.of(trial, H100).is_current(after, H100) == (edit in HARMLESS)
    expected = outcome is Outcome.VERIFIED if edit in HARMLESS else None
    assert [kernel_checks.has_passed(replace(after, problem=p), H100) for p in (PROBLEM, LARGER)] == [expected] * 2


@pytest.fixture
def forget_digests():
    """A function that drops what a process remembers of code, as a new process would not have it."""

    def forget():
        for cached in (_launcher, _revision, kernel_checks._revision_today, code_digest._definitions):
            cached.cache_clear()

    yield forget
    forget()


LAUNCHER_EDITS = {
    "binding": (cuda_driver, "_STREAM_OFFSET", 0),
    "loading": (cuda_driver, "_DEFAULT_SHARED_LIMIT", 0),
    "TMA encoding": (cuda_driver, "_MAP_SWIZZLES", {32: 3, 64: 2, 128: 1}),
    "type codes": (cuda_driver, "DATA_TYPES", dtypes.DATA_TYPES | {torch.float16: dtypes.DATA_TYPES[torch.bfloat16]}),
    "a struct's layout": (cuda_driver, "_LAUNCH_CONFIG", struct.Struct("@7IPPI")),
    "a descriptor's strides": (tensor_map.TensorMap, "byte_strides", property(lambda self: ())),
    "parameter memory": (cuda_driver, "_MAP_ALIGNMENT", 8),
    **{
        name: (launch.Launch, name, lambda *_: None)
        for name in ("_index_values", "_through_triton", "parameter_format")
    },
}


@pytest.mark.parametrize("edit", LAUNCHER_EDITS)
def test_an_edit_of_the_launcher_ends_a_revision_and_a_check_result(edited, forget_digests, edit):
    solution, blas = edited({}), registry.solution(PROBLEM, H100, "conv.gemm.fwd")
    kernel_checks.save_result(Trial(solution, Outcome.VERIFIED), H100)
    before, without_kernels = revision(solution, H100), revision(blas, H100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*LAUNCHER_EDITS[edit])
        forget_digests()
        assert revision(solution, H100) != before
        assert revision(blas, H100) == without_kernels
        assert kernel_checks.has_passed(solution, H100) is None
    forget_digests()
    assert kernel_checks.has_passed(solution, H100) is True


def test_the_launchers_digest_is_the_same_with_and_without_cuda(monkeypatch, forget_digests):
    digests = set()
    for function in (None, len):
        monkeypatch.setattr(torch_internals, "current_raw_stream", function)
        forget_digests()
        digests.add(_launcher())
    assert len(digests) == 1


def test_what_a_constructor_keeps_in_private_attributes_is_part_of_a_revision(monkeypatch, forget_digests):
    solution, construct = registry.solution(PROBLEM, CPU, "conv.gemm.fwd"), Scratch.__init__
    before = revision(solution, CPU)

    def with_overlapping_regions(self, *arguments):
        construct(self, *arguments)
        self._regions = [replace(region, offset=0) for region in self._regions]

    monkeypatch.setattr(Scratch, "__init__", with_overlapping_regions)
    forget_digests()
    assert revision(solution, CPU) not in (before, UNPLANNED)


def test_settings_are_no_part_of_a_revision(forget_digests):
    usual = all_revisions()
    forget_digests()
    with solvent.options(find_mode="normal", vendor=False, workspace_limit=2**20):
        assert all_revisions() == usual


def test_a_launch_that_failed_and_was_mended_must_pass_again(edited):
    broken, mended = edited({"count // 64": "min(count // 64, 2)"}), edited({})
    assert revision(broken, H100) == revision(mended, H100)
    kernel_checks.save_result(Trial(broken, Outcome.VERIFIED), H100)
    kernel_checks.save_result(Trial(replace(broken, problem=LARGER), Outcome.WRONG), H100)
    assert kernel_checks.has_passed(mended, H100) is None
    kernel_checks.save_result(Trial(mended, Outcome.VERIFIED), H100)
    assert (kernel_checks.has_passed(mended, H100), kernel_checks.has_passed(broken, H100)) == (True, False)


@pytest.mark.parametrize("damage", ["", "device\nrubbish\n\n0123\n"])
def test_a_damaged_failure_stands(edited, cache, damage):
    kernel_checks.save_result(Trial(solution := edited({}), Outcome.WRONG), H100)
    next(cache.rglob("*.failed")).write_text(damage)
    kernel_checks.save_result(Trial(solution, Outcome.VERIFIED), H100)
    assert kernel_checks.has_passed(solution, H100) is False


def test_a_failure_stored_by_the_first_release_stands_until_it_is_cleared(edited, plant, cache):
    solution = edited({}, LARGER)
    plant(solution.solver)
    (cache / "checks" / "ab").mkdir(parents=True)
    note = f"{H100.identity}\n{PROBLEM}\nconv.direct.example (default): 3 elements (of 128) differ\n"
    (cache / "checks" / "ab" / f"{'0' * 30}.failed").write_text(note)
    kernel_checks.save_result(Trial(solution, Outcome.VERIFIED), H100)
    assert kernel_checks.has_passed(solution, H100) is False
    kernel_checks.clear()
    assert kernel_checks.has_passed(solution, H100) is None


def test_a_stale_wrong_verdict_puts_its_solution_last(plant):
    sized = plant(Sized([1, 2]))
    wrong = Entry(sized.id, "size=1", DEVICE.compiler, "0123456789ab", Outcome.WRONG)
    database.add(Record(DEVICE.identity, str(PROBLEM), (wrong,)))
    assert chosen()[:2] != (sized.id, "size=1")


def test_a_compositions_revision_covers_its_formula():
    problem, composed = (
        registry.parse_problem(registry.primitive("softmax").self_test[0]),
        solver("softmax.composed.fwd"),
    )

    class Moved(type(composed)):
        pass

    class Edited(type(composed)):
        def formula(self, problem, given):
            return {"y": given["x"]}

    solvers = composed, Moved(composed.id, "fwd"), Edited(composed.id, "fwd")
    original, moved, changed = (revision(Solution(problem, each, Config()), CPU) for each in solvers)
    assert original == moved != changed


def all_revisions(order=1):
    """Of every solver that applies to a self-test problem, on the CPU and an absent H100."""
    lines = [line for name in registry.primitive_names() for line in registry.primitive(name).self_test]
    cases = [
        (Solution(problem, each, each.configs(problem, device)[0]), device)
        for problem in map(registry.parse_problem, lines)
        for each, device in itertools.product(registry.solvers_for(problem), (CPU, H100))
        if not each.why_not(problem, device)
    ]
    return [f"{solution.solver}={revision(solution, device)}" for solution, device in cases[::order]][::order]


def in_the_command():
    with precision.own_process():
        print(*all_revisions(-1))


def after_running():
    for name in registry.primitive_names():
        problem = registry.parse_problem(registry.primitive(name).self_test[0])
        usable = [each for each in registry.solvers_for(problem) if not each.why_not(problem, CPU)]
        find([Solution(problem, each, each.configs(problem, CPU)[0]) for each in usable], CPU, repeats=0)
    print(*all_revisions())


def test_revisions_are_the_same_in_the_command_and_in_a_program_that_has_run():
    command, program = (
        run_python("-c", f"from core.test_revision import {name}; {name}()")
        for name in ("in_the_command", "after_running")
    )
    assert len(command.stdout.split()) > 80, command.stderr
    assert command.stdout.split() == program.stdout.split()
    assert UNPLANNED not in command.stdout


def _stale_record(sized, problem=PROBLEM):
    times = {1: 3e-6, 2: 1e-6, 3: 2e-6}
    entries = [Entry(sized.id, f"size={n}", DEVICE.compiler, "old", Outcome.VERIFIED, t) for n, t in times.items()]
    return Record(DEVICE.identity, str(problem), tuple(entries))


def test_the_stale_share_counts_each_records_fastest_entry(plant, shipped, command, monkeypatch):
    sized = plant(Sized([1, 2, 3]))
    store(sized, {"size=1": 1})
    database.add(_stale_record(sized, LARGER))
    database.add(replace(_stale_record(sized), device="another"))
    assert staleness.of_user(DEVICE) == (2, 2, 1, 0)
    monkeypatch.setattr("solvent.cli.commands.doctor._self_test", lambda device: [])
    assert "user: 2; of 2 examined, 50% stale, 0% from another compiler" in command("doctor")
    counts = staleness.of_shipped(H100)
    assert 100 < counts.examined <= 200 < counts.records


def test_refresh_restamps_only_what_it_measures(plant, command, tmp_path, monkeypatch):
    monkeypatch.setattr("solvent.cli.commands.db.let_pytorch_tune", lambda: None)  # it would outlast the test
    sized = plant(Sized([1, 2, 3]))
    before, foreign = _stale_record(sized), replace(_stale_record(sized), device="~another")
    text_files.write(file := tmp_path / "records.jsonl.gz", before.line() + foreign.line())
    assert command("db refresh --best 2 --json", file) == [{"refreshed": 1}]
    after, untouched = map(Record.parse, gzip.decompress(file.read_bytes()).splitlines())
    assert (untouched, after.entries[0]) == (foreign, before.entries[0])
    for entry in after.entries[1:]:
        assert entry.is_current(registry.solution(PROBLEM, DEVICE, sized.id, entry.config), DEVICE)
        assert entry.seconds > 3e-6 or DEVICE.is_gpu
    assert sorted(entry.config for entry in after.entries[1:]) == ["size=2", "size=3"]
    assert not list(database.user_records())


def test_refresh_takes_stale_winners_first_and_stops_at_its_budget(plant, monkeypatch):
    sized = plant(Sized([1, 2, 3]))
    winner = Entry.of(Trial(registry.solution(PROBLEM, DEVICE, sized.id, "size=2"), Outcome.VERIFIED, 0, 1e-6), DEVICE)
    records = [_stale_record(sized).merged([winner]), _stale_record(sized, LARGER)]
    monkeypatch.setattr(refresh, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    assert [record.problem for record in refresh.refresh(records, DEVICE, 3, budget=1)] == [str(LARGER)]


def test_a_merge_beyond_the_memory_limit_writes_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_KEPT_CHARACTERS", 1000)
    (source := tmp_path / "in").write_text(Record("device", "problem").line() * 100)
    command("db merge", tmp_path / "out", source)
    source.write_text("".join(Record("device", f"problem {number}").line() for number in range(100)))
    assert "db import" in command("db merge", tmp_path / "out", source, status=2)
    assert (tmp_path / "out").read_text() == Record("device", "problem").line()
