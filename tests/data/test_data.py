import gzip
import hashlib
import tempfile
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellwright.data import spool
from cellwright.data import text as text_module
from cellwright.data.batching import fingerprint, hold_out, scoring_batches, shuffled_batches
from cellwright.data.corpus import Corpus
from cellwright.data.spelling import END, PADDING, START, UNKNOWN, Alphabet
from cellwright.data.streams import Streams
from cellwright.data.vectors import read_vectors
from cellwright.data.vocabulary import Vocabulary
from cellwright.errors import InputError, RunError
from cellwright.tasks.spelling import Speller

TEXT = "café au lait\n\n  two\tspaces \nlast line\n"


def tokens_of(corpus):
    return [corpus.types[i] for i in corpus.ids[:]]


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
    assert Vocabulary.build(corpus.types, corpus.counts(), min_count=1, max_size=3).tokens == [
        "<unk>",
        "\n",
        "a",
    ]
    vocabulary = Vocabulary.build(corpus.types, corpus.counts(), min_count=2, max_size=100)
    assert vocabulary.tokens == ["<unk>", "\n", "a", "b"]
    assert vocabulary.encode(tokens_of(corpus)).tolist() == [0, 3, 2, 2, 0, 3, 2, 0, 1]
    assert vocabulary.count_unknown(corpus) == 2


def test_a_corpus_holds_many_types(tmp_path):
    words = ["same"] * 20_000 + [f"w{i}" for i in range(70_000)]
    assert tokens_of(Corpus.read(write(tmp_path, " ".join(words).encode()), "word")) == [*words, "\n"]


def test_a_large_corpus_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_MOST_BYTES_IN_MEMORY", 1 << 16)
    monkeypatch.setattr(spool, "_ROWS_AT_ONCE", 1 << 14)
    file = write(tmp_path, b"one two " * 500_000)
    tracemalloc.start()
    corpus = Corpus.read(file, "char")
    counts = corpus.split(3_000_000)[1].counts()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(corpus) / 2
    assert counts[corpus.types.index("o")] == 250_000


@settings(deadline=None)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 9))
def test_every_token_is_a_target_once_and_follows_its_predecessor(length, count, unroll):
    streams = Streams(np.arange(1, length + 1), count, unroll)
    windows = list(streams.windows())
    inputs, targets, real = (np.concatenate(parts).T for parts in zip(*windows, strict=True))
    assert len(windows) == len(streams)
    assert targets[real].tolist() == list(range(1, length + 1))
    assert inputs[real].tolist() == list(range(length))


@settings(deadline=None)
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 9), st.integers(0, 59))
def test_streams_that_begin_elsewhere_are_those_of_the_rotated_text(length, count, unroll, begin):
    tokens, begin = np.arange(1, length + 1), begin % length
    rotated = Streams(np.roll(tokens, -begin), count, unroll).windows()
    for ours, expected in zip(Streams(tokens, count, unroll).windows(begin=begin), rotated, strict=True):
        assert all(map(np.array_equal, ours, expected))


def test_penn_treebank_has_its_published_counts(data_dir):
    corpus = Corpus.read(data_dir / "ptb/ptb.train.txt.gz", "word")
    assert len(corpus) == 887_521 + 42_068
    assert len(Vocabulary.build(corpus.types, corpus.counts(), min_count=1, max_size=50_000)) == 10_000


def test_decomposed_accents_read_as_composed_across_blocks(tmp_path, monkeypatch):
    from cellwright.data import text

    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 7)
    composed = "Việt café 한국어\n" * 9
    (tmp_path / "text.txt").write_text(unicodedata.normalize("NFD", composed), encoding="utf-8")
    assert "".join(text.read_blocks(tmp_path / "text.txt")) == composed


@settings(deadline=None)
@given(st.text("ab\n"), st.integers(1, 5))
def test_lines_do_not_depend_on_where_blocks_end(tmp_path_factory, text, block):
    file = write(tmp_path_factory.getbasetemp(), text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "BLOCK_CHARACTERS", block)
        assert list(text_module.read_lines(file)) == text.splitlines()


def test_a_temporary_folder_that_takes_no_more_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_MOST_BYTES_IN_MEMORY", 8)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(RunError, match=r"gone: cannot hold the data.*TMPDIR"):
        spool.Spool(np.int32).append(range(9))


def test_sequences_come_back_whole_from_disk(monkeypatch):
    monkeypatch.setattr(spool, "_MOST_BYTES_IN_MEMORY", 64)
    random, stored = np.random.default_rng(0), spool.Sequences(np.float32, (3,))
    sequences = [random.random((length, 3), np.float32) for length in (4, 0, 9, 1)]
    for sequence in sequences:
        stored.append(sequence)
        np.testing.assert_array_equal(stored[0], sequences[0])  # reading between writes moves the file
    batch, lengths = stored.padded([3, 1, 2])
    assert lengths.tolist() == [1, 0, 9]
    np.testing.assert_array_equal(batch[:, 2], sequences[2])
    np.testing.assert_array_equal(batch[:, 0], np.pad(sequences[3], ((0, 8), (0, 0))))


@settings(deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=90), st.integers(1, 9))
def test_every_example_is_in_one_batch(lengths, size):
    lengths = np.array(lengths)
    for batches in shuffled_batches(lengths, size, 0, 1), list(scoring_batches(lengths, 40)):
        assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= 40 for batch in batches)


def test_held_out_examples_follow_the_classes_and_leave_each_one_to_train_on():
    classes = np.repeat([0, 1, 2], [700, 299, 1])
    train, valid = hold_out(classes, seed=0)
    assert sorted([*train, *valid]) == list(range(1000))
    assert np.bincount(classes[valid], minlength=3).tolist() == [70, 30, 0]


def test_copies_are_held_out_together_and_a_very_common_one_is_trained_on():
    texts = [f"text {n % 200}" for n in range(600)] + [""] * 400
    groups, classes = np.array([*map(fingerprint, texts)]), np.random.default_rng(0).integers(0, 2, 1000)
    classes[[5, 207]] = 2, 3  # rare classes among the copies of other classes' texts
    for seed in range(20):
        train, valid = hold_out(classes, seed, groups)
        assert (len(train), len(valid)) == (937, 63)
        assert not set(groups[train]) & set(groups[valid])
        assert set(classes[train]) == {0, 1, 2, 3}


def test_spelling_marks_ends_and_rare_characters_and_keeps_both_ends_of_a_long_word():
    alphabet = Alphabet.build(["ab", "b😀", "c"], np.array([2, 1, 0]))
    assert alphabet.characters == "ab"
    short, long = Speller(alphabet).spell(["b😀", "a" * 40 + "b" * 16]).tolist()
    assert short == [START, 5, UNKNOWN, END] + [PADDING] * 30
    assert long == [START, *[4] * 16, *[5] * 16, END]


@pytest.mark.parametrize("header", ["", "4 2\r\n"])
def test_vectors_are_found_as_spelled_or_in_lower_case(tmp_path, header):
    file = write(tmp_path, f"{header}the 1 2 \nnew york 3 4\n\nUS 5 6\nus 7 8\nlast 9 9\n".encode())
    vectors = read_vectors(file, ["The", "US", "absent"], most_others=2)
    np.testing.assert_array_equal(vectors.known, [[1, 2], [5, 6], [np.nan, np.nan]])
    assert (vectors.other_words, vectors.others.tolist()) == (["the", "new york"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 1\n", "line 2: has 1 numbers"),
        (b"a 1 x\n", "line 1: holds"),
        (b"z 1 2\n", "none of"),
        (b"", "none of"),
    ],
)
def test_bad_vectors_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_vectors(write(tmp_path, content), ["a", "b"])


def test_words_of_vectors_may_be_or_hold_any_space(tmp_path):
    words = ["a", ". . .", ".\xa0.\xa0.", "\xa0", "\x85", "\u2028", "2008"]
    file = write(tmp_path, "".join(f"{word} {n} 1 \n" for n, word in enumerate(words)).encode())
    assert read_vectors(file, words).known[:, 0].tolist() == list(range(len(words)))


def test_vectors_in_a_zip_archive_are_chosen_by_size(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "v.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("README.txt", "Some vectors")
        archive.writestr("counts.txt", "a 17\n")
        archive.writestr("citation.txt", "Müller".encode("cp1252"))
        archive.writestr("v.2d.txt", "a 1 2\n")
    assert read_vectors(file, ["a"]).known.tolist() == [[1, 2]]
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("v.vec", "1 3\na 3 4 5\n")
    assert read_vectors(file, ["a"], size=3).known.tolist() == [[3, 4, 5]]
    with pytest.raises(InputError, match=r"of size 2, 'v\.vec' of size 3; .*--embedding-size"):
        read_vectors(file, ["a"])
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(InputError, match="cannot be read as a zip file"):
        read_vectors(file, ["a"])
