"""The part of a text that a language model holds out."""

import random

import pytest

from cellwright.data import passages
from cellwright.data.corpus import Corpus, detokenize

DRAW = random.Random(0)
LINES = [" ".join(f"w{DRAW.randrange(50)}" for _ in range(DRAW.randint(5, 12))) + "\n" for _ in range(400)]
each_unit = pytest.mark.parametrize("unit", ["word", "char"])


@pytest.fixture
def split(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "_TOKENS_AT_ONCE", 1000)

    def call(text, unit):
        (tmp_path / "text.txt").write_text(text)
        corpus = Corpus.read(tmp_path / "text.txt", unit)
        *parts, shares_text = passages.hold_out_end(corpus, len(corpus) // 10, unit)
        assert sum(map(len, parts)) == len(corpus) and 0.07 < len(parts[1]) / len(corpus) <= 0.1
        return *(detokenize([corpus.types[i] for i in part.ids[:]], unit) for part in parts), shares_text

    return call


def test_a_text_without_copies_loses_its_last_tenth(split):
    train, valid, shares_text = split("".join(LINES), "char")
    assert train + valid == "".join(LINES) and not shares_text


@each_unit
@pytest.mark.parametrize(
    "lines", [LINES * 3, DRAW.sample(LINES * 3, 1200), LINES + LINES[:5], LINES[:40] * 30]
)
def test_copies_of_a_line_stay_on_one_side(lines, unit, split):
    train, valid, shares_text = split("".join(lines), unit)
    assert set(train.splitlines()).isdisjoint(valid.splitlines()) and not shares_text
    assert sorted((train + valid).splitlines(keepends=True)) == sorted(lines)


@each_unit
def test_passages_that_recur_within_one_long_line_stay_on_one_side(unit, split):
    prose = "".join(LINES).replace("\n", " ")
    train, valid, _ = split(f"{prose}and {prose}or then {prose}", unit)
    train, words = train.split(), valid.split()
    seen = {tuple(train[i : i + 8]) for i in range(len(train))}
    assert sum(tuple(words[i : i + 8]) in seen for i in range(len(words))) < 0.1 * len(words)


@each_unit
def test_empty_lines_and_speakers_stay_with_their_speeches(unit, split):
    train, valid, _ = split("".join(f"\nROMEO:\n{line}" for line in LINES * 2), unit)
    speeches = valid.splitlines()[2::3]
    assert valid == "".join(f"\nROMEO:\n{line}\n" for line in speeches)
    assert set(speeches).isdisjoint(train.splitlines())


def test_a_few_lines_repeated_are_said_to_be_shared(split):
    assert split("".join(LINES[:3] * 50), "word")[2]
