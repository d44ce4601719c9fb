"""What is kept in memory or on disk to spare the host's time must not hide a change."""

import itertools

import pytest
import torch
from support.helpers import H100

from solvent.errors import NotApplicableError
from solvent.runtime import environment, language, triton_key
from solvent.runtime.launch import Fixed, Launch, Multiple, Pointer


def test_a_result_is_kept_until_a_variable_changes(monkeypatch):
    calls = itertools.count()
    kept = environment.per_environment(lambda name: (next(calls), environment.own(name)))
    assert [kept("SOLVENT_CONV"), kept("SOLVENT_CONV")] == [(0, None)] * 2
    monkeypatch.setenv("SOLVENT_CONV", "0")
    assert kept("SOLVENT_CONV") == (1, ("0", "SOLVENT_CONV=0"))


def test_tritons_key_is_kept_until_its_files_change_or_it_is_damaged(tmp_path):
    (library := tmp_path / "triton" / "_C" / "libtriton.so").parent.mkdir(parents=True)
    library.write_text("old")
    keys = (f"key {number}" for number in itertools.count())

    def key(folder=tmp_path / "kernels"):
        return triton_key.stored(folder, tmp_path / "triton", keys.__next__)

    assert [key(), key()] == ["key 0", "key 0"]
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(b"\xff" + file.read_bytes())
    assert [key(), key()] == ["key 1", "key 1"]
    library.write_text("newer")
    assert [key(), key(), key(library / "unwritable")] == ["key 2", "key 2", "key 3"]


@language.jit
def nothing(tensor, number):
    pass


@pytest.mark.skipif(bool(language.UNAVAILABLE), reason=str(language.UNAVAILABLE))
def test_launches_share_a_variant_only_if_the_compiler_sees_no_difference():
    def specialization(number, alignment=16, **more):
        return Launch(nothing, H100, 1, [Pointer(torch.float16, alignment)], {"number": number}, **more).specialization

    assert specialization(3) is specialization(Multiple(16, 1))
    numbers = 3, Multiple(8, 8), Fixed(1), Fixed(True), Fixed(8), (3,), (3, 3), ((3,), 3), ((3, 3),), (3, (3,))
    others = (
        specialization(3, alignment=8),
        specialization(3, wide=True),
        specialization(3, warps=8),
        specialization(3, stages=2),
    )
    assert len({*map(str, [*map(specialization, numbers), *others])}) == len(numbers) + len(others)
    with pytest.raises(NotApplicableError, match="does not fit in i32"):
        specialization(2**31)
    with pytest.raises(AssertionError, match="false promise"):
        specialization(Multiple(12, 8))
