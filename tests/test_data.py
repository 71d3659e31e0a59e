import gzip
import hashlib
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cellwright.data import text as text_module
from cellwright.data.corpus import Corpus
from cellwright.data.streams import Streams
from cellwright.data.vocabulary import Vocabulary
from cellwright.errors import InputError

TEXT = "café au lait\n\n  two\tspaces \nlast line\n"


def tokens_of(corpus):
    return [corpus.types[i] for i in corpus.ids]


def write(folder, content, name="text.txt"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("plain.txt", TEXT.encode(), "utf-8"),
        ("bom.txt", TEXT.encode("utf-8-sig"), "utf-8"),
        ("crlf.txt", TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        ("packed.txt.GZ", gzip.compress(TEXT.encode(), mtime=0), "utf-8"),
        ("windows.txt", TEXT.encode("cp1252"), "cp1252"),
        ("wide.txt", TEXT.encode("utf-16"), "utf-16"),
    ],
)
def test_every_way_of_saving_a_text_reads_the_same(tmp_path, name, content, encoding):
    corpus = Corpus.read(write(tmp_path, content, name), "char", encoding)
    assert "".join(tokens_of(corpus)) == TEXT
    assert corpus.sha256 == hashlib.sha256(TEXT.encode()).hexdigest()


@settings(deadline=None)
@given(st.text("ab \t\n", min_size=1).filter(str.strip), st.integers(1, 5))
def test_words_do_not_depend_on_where_blocks_end(tmp_path_factory, text, block):
    file = write(tmp_path_factory.getbasetemp(), text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "BLOCK_CHARACTERS", block)
        corpus = Corpus.read(file, "word")
    lines = text.rstrip(" \t").splitlines()
    assert tokens_of(corpus) == [token for line in lines for token in [*line.split(), "\n"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("late.txt", b"a good line\n" * 9000 + b"caf\xe9\n", r"late.txt, line 9001: .*--encoding"),
        ("wide.txt", "text".encode("utf-16-le"), r"wide.txt, line 1: .*--encoding"),
        ("empty.txt", b"", "empty.txt: holds no text"),
        ("blank.txt", b" \n\n", "blank.txt: holds no text"),
        ("cut.gz", gzip.compress(TEXT.encode())[:-9], "cut.gz: not a whole gzip file"),
        ("plain.gz", b"not compressed", "plain.gz: not a whole gzip file"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        Corpus.read(write(tmp_path, content, name), "word")


def test_vocabulary_keeps_the_frequent_tokens_and_counts_the_rest(tmp_path):
    corpus = Corpus.read(write(tmp_path, b"c b a a <unk> b a d\n"), "word")
    assert Vocabulary.build(corpus, min_count=1, max_size=3).tokens == ["<unk>", "\n", "a"]
    vocabulary = Vocabulary.build(corpus, min_count=2, max_size=100)
    assert vocabulary.tokens == ["<unk>", "\n", "a", "b"]
    assert vocabulary.encode_corpus(corpus).tolist() == [0, 3, 2, 2, 0, 3, 2, 0, 1]
    assert vocabulary.count_unknown(corpus) == 2


def test_token_numbers_widen_as_types_arrive(tmp_path):
    words = ["same"] * 20_000 + [f"w{i}" for i in range(70_000)]
    assert tokens_of(Corpus.read(write(tmp_path, " ".join(words).encode()), "word")) == [*words, "\n"]


def test_a_long_line_is_read_in_a_few_bytes_a_token(tmp_path):
    file = write(tmp_path, b"one two " * 500_000)
    tracemalloc.start()
    corpus = Corpus.read(file, "char")
    tokens = Vocabulary.build(corpus, 1, 100).encode_corpus(corpus)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * len(tokens)


@settings(deadline=None)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 9))
def test_every_token_is_a_target_once_and_follows_its_predecessor(length, count, unroll):
    streams = Streams(np.arange(1, length + 1), 0, count, unroll)
    windows = list(streams.windows())
    inputs, targets, real = (torch.cat(parts).T for parts in zip(*windows, strict=True))
    assert len(windows) == len(streams)
    assert targets[real].tolist() == list(range(1, length + 1))
    assert inputs[real].tolist() == list(range(length))


def test_penn_treebank_has_its_published_counts(data_dir):
    corpus = Corpus.read(data_dir / "ptb/ptb.train.txt.gz", "word")
    assert len(corpus) == 887_521 + 42_068
    assert len(Vocabulary.build(corpus, min_count=1, max_size=50_000)) == 10_000


def test_decomposed_accents_read_as_composed_across_blocks(tmp_path, monkeypatch):
    from cellwright.data import text

    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 7)
    composed = "Việt café 한국어\n" * 9
    (tmp_path / "text.txt").write_text(unicodedata.normalize("NFD", composed), encoding="utf-8")
    assert "".join(text.read_blocks(tmp_path / "text.txt")) == composed
