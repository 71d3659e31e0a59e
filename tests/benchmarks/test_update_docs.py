"""The docs' speed figures are those of benchmarks/results.json."""

import importlib.util
from pathlib import Path

import pytest

from cellwright.bench import results_file

_spec = importlib.util.spec_from_file_location(
    "update_docs", Path(__file__).parents[2] / "benchmarks/update_docs.py"
)
update_docs = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(update_docs)

REMEDY = "run python benchmarks/update_docs.py"


@pytest.fixture
def entries():
    return results_file.read(update_docs.RESULTS)


def test_every_block_stands_once_and_is_up_to_date(entries):
    names = []
    for page in update_docs.pages():
        text = page.read_text("utf-8")
        assert update_docs.filled(text, entries) == text, f"{page.name}: {REMEDY}"
        names += [match[2] for match in update_docs.BLOCK.finditer(text)]
    assert sorted(names) == sorted(update_docs.BLOCKS)


def test_the_plot_is_up_to_date(entries):
    assert update_docs.plot_digest(entries).encode() in update_docs.PLOT.read_bytes(), REMEDY


def test_no_contender_failed_or_was_missing(entries):
    for entry in update_docs.suites(entries).values():
        for result in entry["results"]:
            assert not result["failures"]
            assert not any(reason.startswith("missing") for reason in result["left_out"].values())


def test_a_loss_is_listed(entries):
    entries["train"]["results"][0]["speedups"]["fastest peer"] = 0.012
    assert "rnn 100,1,64,128: 0.01" in update_docs.losses(entries)
