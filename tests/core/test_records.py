"""Records: what is remembered, how it is chosen, and what happens when the store misbehaves."""

import errno
import json
import logging
import os
import pathlib
import tempfile
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    CPU,
    DEVICE,
    PROBLEM,
    ROOT,
    Planted,
    Sized,
    assert_conv2d_is_right,
    chosen,
    run_python,
    store,
)

import solvent
from solvent.cli.main import main
from solvent.core.db import database, records
from solvent.core.db.records import Entry, Record
from solvent.core.dispatch import selection
from solvent.core.measure.find import Outcome
from solvent.errors import UsageError
from solvent.runtime import storage

SMALL = "conv -n 2 -c 4 -H 8 -W 6 -k 6 -F 1 --json"


@pytest.fixture
def sized(plant):
    return plant(Sized([1, 2, 3]))


@pytest.fixture
def private(tmp_path, monkeypatch):
    """The per-user folder that stands in for the cache."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"solvent-{os.getuid()}"


def record_file(folder):
    (path,) = folder.rglob("records/*/*/*.json")
    return path


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_the_driver_records_and_another_process_uses_it(command):
    (found,) = command(SMALL)
    (reused,) = map(
        json.loads,
        run_python(
            "-m", "solvent", *SMALL.split(), SOLVENT_FIND_MODE="fast", OMP_NUM_THREADS=str(torch.get_num_threads())
        ).stdout.splitlines(),
    )
    assert (found["source"], reused["source"]) == ("find", "user-db")
    assert [reused[key] for key in ("solver", "config", "verified")] == [found["solver"], found["config"], True]


@pytest.mark.parametrize(
    ("settings", "searches"),
    [({"find_mode": "hybrid"}, False), ({"find_mode": "normal"}, True), ({"find_enforce": "update"}, True)],
)
def test_whether_a_recorded_problem_is_searched_again(plant, settings, searches):
    planted = plant(Planted(lambda run, *arguments: run(*arguments[:3])))
    with solvent.options(find_mode="hybrid"):
        chosen()
    selection.forget()
    planted.calls = 0
    with solvent.options(**settings):
        assert chosen()[2] == ("find" if searches else "user-db")
        calls = planted.calls
        assert chosen()[2] == "user-db"
    assert (calls > 0, planted.calls) == (searches, calls)


def test_clean_deletes_the_record_and_searches_nothing(sized):
    store(sized, {"size=2": 1})
    with solvent.options(find_mode="normal", find_enforce="clean"):
        assert chosen() == (sized.id, "size=1", "heuristic")
    assert not list(database.user_records())


@pytest.mark.parametrize("sizes", [[3, 2, 1], [9, 1, 2, 3, 4]])
@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_reordering_or_extending_the_configs_changes_no_stored_choice(sized, sizes, mode):
    store(sized, {"size=1": 5, "size=2": 1, "size=3": 9})
    sized.sizes = sizes
    with solvent.options(find_mode=mode, solvers={"conv": False, "conv.planted": True}):
        assert chosen() == (sized.id, "size=2", "user-db")


@pytest.mark.parametrize("gone", ["config", "solver", "fit"])
@pytest.mark.parametrize("mode", ["fast", "hybrid"])
def test_a_stored_id_that_is_gone_is_a_logged_miss(sized, caplog, monkeypatch, gone, mode):
    store(sized, {"size=2": 1})
    if gone == "config":
        sized.sizes = [1, 3]
    elif gone == "solver":
        sized.id = "conv.planted.renamed"
    else:
        monkeypatch.setattr(sized, "refusal", lambda *_: "is now pickier")
    with solvent.options(find_mode=mode):
        assert chosen()[2] == ("heuristic" if mode == "fast" else "find")
        assert_conv2d_is_right()
    (message,) = warnings(caplog)
    assert "conv.planted.fwd with the config size=2" in message
    with pytest.raises(solvent.SolventError, match=r"conv\.planted\.fwd with the config size=2"):
        solvent.Solution(str(PROBLEM), "conv.planted.fwd", "size=2")


def test_limits_and_switches_apply_at_lookup(sized):
    store(sized, {"size=3": 1, "size=2": 2, "size=1": 3})
    limit = solvent.Solution(str(PROBLEM), sized.id, "size=2").workspace_bytes
    with solvent.options(workspace_limit=limit):
        assert chosen() == (sized.id, "size=2", "user-db")
    with solvent.options(solvers={sized.id: False}):
        assert chosen()[0] != sized.id
    assert chosen() == (sized.id, "size=3", "user-db")


def test_a_search_without_the_favourite_does_not_displace_it(sized):
    with solvent.options(find_mode="normal", solvers={sized.id: False}):
        assert chosen()[2] == "find"
    assert chosen() == (sized.id, "size=1", "heuristic")


def test_user_records_outrank_shipped_ones(sized, tmp_path, monkeypatch):
    store(sized, {"size=2": 1, "size=3": 2})
    shipped = tmp_path / "shipped.jsonl"
    shipped.write_text(next(database.user_records()).line())
    database.clear()
    monkeypatch.setattr(database, "_shipped_path", lambda *_: shipped)
    assert chosen() == (sized.id, "size=2", "system-db")
    store(sized, {"size=3": 50})
    assert chosen() == (sized.id, "size=3", "user-db")


def test_a_pass_never_erases_a_fault_but_new_code_may_try_again(sized, monkeypatch):
    store(sized, {"size=1": Outcome.WRONG, "size=2": 5})
    store(sized, {"size=1": 1})
    assert chosen()[1] == "size=2"
    monkeypatch.setattr(records, "revision", lambda *_: "another")
    assert chosen() == (sized.id, "size=2", "user-db")  # still a hint
    store(sized, {"size=1": 1})
    assert chosen()[1] == "size=1"


def test_cpu_threads_are_part_of_the_device(monkeypatch):
    identity = CPU.identity
    monkeypatch.setattr("torch.get_num_threads", lambda: 77)
    assert identity != CPU.identity
    assert "77 threads" in CPU.identity


def test_the_released_format_opens(command):
    sample = ROOT / "tests" / "data" / "records-format-1.jsonl"
    command("db import", sample)
    assert command("db export -") == sample.read_text()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2].encode(),
        lambda text: b"",
        lambda text: bytes(range(256)),
        lambda text: b"[" * 100_000,
        lambda text: text.replace('"time_us": 1.0', '"time_us": NaN').encode(),
        lambda text: text.replace("fwd fp32", "fwd fp16").encode(),
    ],
)
def test_a_damaged_record_costs_one_warning_and_is_replaced(sized, cache, caplog, damage):
    store(sized, {"size=2": 1})
    path = record_file(cache)
    path.write_bytes(damage(path.read_text()))
    assert chosen()[2] == "heuristic"
    store(sized, {"size=3": 1})
    assert chosen()[1] == "size=3"
    assert len(warnings(caplog)) == 1


def test_a_newer_record_is_neither_used_nor_lost(sized, cache, caplog, command):
    store(sized, {"size=2": 1})
    path = record_file(cache)
    path.write_text(newer := path.read_text().replace('"format": 1', '"format": 2'))
    assert chosen()[2] == "heuristic"
    store(sized, {"size=3": 1})
    assert chosen()[1] == "size=3"
    command("db clear")
    assert path.read_text() == newer
    (message,) = warnings(caplog)
    assert "format 2" in message


@given(st.data())
def test_a_mangled_line_parses_or_is_a_usage_error(data):
    line = Record("d", "p", (Entry("s", "c", "t", "r", Outcome.VERIFIED, 1e-6, 8, 0.1, "why"),)).line()
    start = data.draw(st.integers(0, len(line)))
    patch = data.draw(st.text('{}[]",:-01e', max_size=2) | st.sampled_from(["null", "true", "1e999"]))
    try:
        record = Record.parse(line[:start] + patch + line[start + data.draw(st.integers(0, 12)) :])
    except UsageError:
        return
    assert Record.parse(record.line()).line() == record.line()


def test_an_unwritable_cache_falls_back_to_a_private_folder(sized, cache, private, caplog, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("SOLVENT_CACHE_DIR", str(cache / "file" / "below"))
    store(sized, {"size=2": 1})
    store(sized, {"size=3": 2})
    selection.forget()
    assert chosen() == (sized.id, "size=2", "user-db")
    assert record_file(private)
    assert private.stat().st_mode & 0o777 == 0o700
    assert len(warnings(caplog)) == 1


def test_a_missing_home_falls_back_too(sized, private, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("SOLVENT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    store(sized, {"size=2": 1})
    assert [path.name for path in tmp_path.iterdir()] == [private.name]
    assert record_file(private)


def test_a_private_folder_that_others_can_write_is_not_used(private):
    private.mkdir()
    private.chmod(0o777)
    assert list(storage.places(create=True)) == [storage.cache_directory()]


def test_a_full_disk_keeps_the_old_record_and_the_new_one_in_memory(sized, cache, private, monkeypatch):
    def full(path, content):
        with path.open("wb") as file:
            file.write(content[:9])
        raise OSError(errno.ENOSPC, "No space left on device")

    store(sized, {"size=2": 2})
    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    store(sized, {"size=3": 1})
    assert chosen()[1] == "size=3"
    selection.forget()
    assert chosen()[1] == "size=2"
    assert not list(cache.rglob("*.tmp"))


WRITERS = """
import os, signal, sys, time
from solvent.core.db import database
from solvent.core.measure.find import Outcome
from solvent.core.db.records import Entry, Record

def add(problem, config):
    assert database.add(Record("device", problem, (Entry("s", config, "c", "r", Outcome.VERIFIED, 1.0),)))

def writer(number):
    os.read(gate, 1)
    for round in range(5 if sys.argv[1] == "finish" else 10**9):
        add("shared", str(number))
        add(f"own {number}", str(round))

gate, opener = os.pipe()
children = []
for number in range(32):
    if not (child := os.fork()):
        writer(number)
        os._exit(0)
    children.append(child)
os.write(opener, bytes(32))
if sys.argv[1] == "kill":
    while not all(database.user_record("device", f"own {number}") for number in range(32)):
        time.sleep(0.05)
    for child in children:
        os.kill(child, signal.SIGKILL)
print({os.waitpid(child, 0)[1] for child in children})
"""


@pytest.mark.parametrize(("end", "status"), [("finish", 0), ("kill", 9)])
def test_32_processes_on_one_empty_folder(cache, caplog, monkeypatch, end, status):
    monkeypatch.setenv("SOLVENT_CACHE_DIR", str(cache / "new"))
    result = run_python("-c", WRITERS, end)
    assert (result.stdout, result.stderr) == (f"{{{status}}}\n", "")
    assert {record.problem for record in database.user_records()} == {"shared", *(f"own {n}" for n in range(32))}
    assert not warnings(caplog)


def test_a_lookup_opens_one_file_and_lists_no_folder(sized, monkeypatch):
    for batch in (2, 3, 4):
        store(sized, {"size=2": 1}, replace(PROBLEM, deterministic=batch == 3, tf32=batch == 4))
    opened, real = [], pathlib.Path.open
    monkeypatch.setattr(
        pathlib.Path, "open", lambda path, *rest, **more: opened.append(path) or real(path, *rest, **more)
    )
    monkeypatch.setattr(os, "scandir", None)
    assert database.user_record(DEVICE.identity, str(PROBLEM))
    assert len([path for path in opened if path.exists()]) == 1


def test_db_export_clear_import_and_merge(sized, command, tmp_path):
    first, second, both = (tmp_path / name for name in ("first", "second", "both"))
    store(sized, {"size=1": Outcome.WRONG, "size=2": 2})
    store(sized, {"size=2": 1}, replace(PROBLEM, deterministic=True))
    assert command("db export --json", first) == [{"exported": 2}]
    assert command("db clear --json --match deterministic") == [{"deleted": 1}]
    assert command("db clear") == "Deleted 1 record.\n"
    assert command("db list --json") == []
    store(sized, {"size=1": 0.5, "size=3": 1})
    command("db export", second)
    command("db clear")
    second.write_text(second.read_text(), encoding="utf-16", newline="\r\n")
    command("db merge", both, first, second)
    command("db import", both)
    assert chosen() == (sized.id, "size=3", "user-db")
    assert sorted(entry["outcome"] for entry in command("db list --json")) == ["verified"] * 3 + ["wrong"]
    assert "size=3" in command("db list")


def test_db_reports_bad_lines_and_keeps_the_rest(sized, command, tmp_path):
    store(sized, {"size=2": 1})
    path = tmp_path / "records"
    path.write_text(text := '{"format": 2}\n' + command("db export -") + "rubbish\n")
    command("db clear")
    complaints = command("db import", path, tmp_path / "absent", status=2)
    assert all(words in complaints for words in ("line 1 is skipped: it has format 2", "line 3", "cannot read"))
    assert chosen()[1] == "size=2"
    assert "left unchanged" in command("db merge", path, path, status=2)
    assert path.read_text() == text
    assert "cannot write" in command("db export", tmp_path / "no" / "folder", status=2)


def test_db_touches_only_its_own_files(sized, command, cache, tmp_path):
    store(sized, {"size=2": 1})
    (tmp_path / "link").symlink_to(kept := cache / "records" / "export.json")
    command("db export", tmp_path / "link")
    command("db clear")
    assert (tmp_path / "link").is_symlink()
    assert Record.parse(kept.read_text()).best.config == "size=2"
    assert "cannot write" in command("db export .", status=2)


def test_a_new_time_beats_the_one_in_a_read_only_cache(sized, cache, private, monkeypatch):
    store(sized, {"size=2": 1, "size=3": 2})
    os.utime(record_file(cache), (0, 0))
    write = storage.write_atomically
    monkeypatch.setattr(
        storage, "write_atomically", lambda path, text: write(path / "refused" if cache in path.parents else path, text)
    )
    store(sized, {"size=2": 50})
    assert chosen()[1] == "size=3"


def _one_entry(config, device="d"):
    return Record(device, str(PROBLEM), (Entry("s", config, "c", "r", Outcome.WRONG),))


def _configs():
    return {entry.config for entry in database.user_record("d", str(PROBLEM)).entries}


def test_a_writer_that_is_overtaken_loses_nothing(cache, monkeypatch):
    def overtaken(name, text):
        if name.endswith(".json"):
            monkeypatch.setattr(storage, "save", save)
            assert database.add(_one_entry("quick"))
        return save(name, text)

    save = storage.save
    monkeypatch.setattr(database, "_updating", threading.RLock())  # as if they were two processes
    monkeypatch.setattr(storage, "save", overtaken)
    assert database.add(_one_entry("slow"))
    assert _configs() == {"quick", "slow"}
    assert list(record_file(cache).parent.iterdir()) == [record_file(cache)]


def test_processes_that_add_to_one_record_lose_nothing():
    def write(writer):
        return not all(database.add(_one_entry(f"{writer} {turn}")) for turn in range(25))

    children = [os.fork() or os._exit(write(writer)) for writer in range(4)]
    assert not any(os.waitpid(child, 0)[1] for child in children)
    assert len(_configs()) == 100


def test_a_merge_past_the_size_limit_is_refused(tmp_path):
    halves = [_one_entry(letter * 2**21) for letter in "ab"]
    assert [database.add(half) for half in halves] == [True, False]
    database.forget()
    assert database.add(_one_entry("c"))
    assert _configs() == {"a" * 2**21, "c"}
    (source := tmp_path / "halves").write_text("".join(half.line() for half in halves))
    assert main(["db", "merge", str(tmp_path / "out"), str(source)]) == 2
    assert not (tmp_path / "out").exists()


def test_db_prints_text_as_text_and_few_complaints(tmp_path, capsys):
    lines = [_one_entry("c", device).line() for device in ("\x1b]0;title", "\ud800")]
    (source := tmp_path / "records").write_text("".join(lines) + "junk\n" * 1000)
    assert (main(["db", "import", str(source)]), main(["db", "list"])) == (2, 0)
    out, complaints = capsys.readouterr()
    assert r"\x1b]0;title" in out
    assert r"\ud800" in out
    assert complaints.count("\n") == 21
    assert "980 more lines" in complaints
