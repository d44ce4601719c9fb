"""A problem's line is the key of its record, so a stored line must print back byte for byte."""

import json

import pytest
from support.helpers import H100, ROOT

from solvent.core.db import database
from solvent.core.registry import parse_problem


def changed(lines):
    assert lines
    return [line for line in lines if str(parse_problem(line)) != line]


@pytest.mark.parametrize("primitive", ["conv", "batch_norm", "fold"])
def test_shipped_lines_print_back(primitive, shipped):
    assert not changed(list(database.shipped_problems(H100.identity, primitive)))


def test_lines_that_the_first_release_recorded_print_back():
    records = map(json.loads, (ROOT / "tests/data/records-format-1.jsonl").read_text().splitlines())
    assert not changed([record["problem"] for record in records if "problem" in record])
