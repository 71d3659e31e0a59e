import gzip
import json

import numpy as np
import pytest

from cellwright.data.labelled import Request, open_source
from cellwright.errors import InputError
from cellwright.tasks.pooled.texts import tokenize
from cellwright.tasks.settings import classify, regress
from cellwright.tasks.targets.classes import Classes, coarsest_levels

ROWS = [("good", "Warm, fresh bread today"), ("bad", "It was #1 for dirt"), ("good", "A fine old room")] * 2
NAN = np.nan


def each(pattern):
    return "".join(pattern.format(label=label, text=text, n=n) for n, (label, text) in enumerate(ROWS))


def read(folder, name, content=None, **request):
    if content is not None:
        (folder / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    own = {name: request.pop(name) for name in Request._fields if name in request}
    settings = (regress if request.pop("numeric", False) else classify).Settings(**request)
    return list(open_source(Request(folder / name, own.pop("encoding", "utf-8"), settings, **own)).examples)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "label,text\n" + each('{label},"{text}"\n')),
        ("a.CSV.gz", "\ufeffReviews of May;\r\n;\r\nREVIEW;Class\r\n" + each("{text};{label}\r\n;\r\n")),
        ("a.csv", "id,remark,verdict\n" + each('{n},"{text}",{label}\n')),
        ("a.csv", each('{label},"{text}"\n')),
        ("a.tsv", each("{text}\t{label}\n")),
        ("a.txt", each("{label}\t{text}\n")),
        ("a.txt", "sentence;label\n" + each("{text};{label}\n")),
        ("a.txt", each("{text};{label}\n")),
        ("a.txt", "remark|verdict\n" + each("{text}|{label}\n")),
        ("a.csv", "label,text\n\ufefflabel,text\n" + each('{label},"{text}"\nlabel,text\n')),
        ("a.csv", "Bewertung;Kommentar\n" + each("{label};{text}\n")),
        ("a.csv", "Bewertung;Kommentar\n" + each("{label};{text}\n") + "Bewertung;Kommentar\n"),
        ("a.csv", "評価,レビュー本文\n" + each('{label},"{text}"\n')),
        ("a.csv", "0,1\n" + each('{label},"{text}"\n')),
        ("a.csv", ",0,1\n" + each('{n},{label},"{text}"\n')),
        ("a.train", each("{label} {text}\n\n")),
        ("a.txt", each("__label__{label} {text}\n")),
        ("a.txt", each("{text}\t__label__{label}\n")),
        ("a.jsonl", each('{{"id": {n}, "Text": "{text}", "label": "{label}"}}\n\n')),
    ],
)
def test_every_layout_of_texts_gives_the_same_examples(tmp_path, name, content):
    assert [(label, text.strip()) for _, label, text, _ in read(tmp_path, name, content)] == ROWS


def test_a_text_before_two_numbers_is_no_sequence(tmp_path):
    examples = read(tmp_path, "a.tsv", "sentence\tlabel\tidx\n" + each("{text}\t1\t{n}\n"))
    assert [example[1:3] for example in examples] == [("1", text) for _, text in ROWS]


@pytest.mark.parametrize(
    ("first", "asked"), [("question", {}), ("1", {"label": "1", "text": "2"}), ("2", {"text": "2"})]
)
def test_a_label_that_could_name_a_column_is_no_header(tmp_path, first, asked):
    rows = [(label, f"the text number {n}") for n, label in enumerate([first, "7"] * 3)]
    content = "".join(f"{label},{text}\n" for label, text in rows)
    assert [example[1:3] for example in read(tmp_path, "a.csv", content, **asked)] == rows


@pytest.mark.parametrize(
    ("first", "last"),
    [(("rare", "So so, all in all"), []), (("Good", "fine"), []), (("rare", "x"), [("rare", "y")])],
)
def test_a_first_row_with_a_rare_label_is_kept(tmp_path, first, last):
    rows = [first, *ROWS * 200, *last]
    content = "".join(f"{label};{text}\n" for label, text in rows)
    assert [example[1:3] for example in read(tmp_path, "a.csv", content)] == rows


def test_a_column_that_is_named_as_one_of_its_labels(tmp_path):
    content = "sms,spam\n" + "Win a prize today,spam\nSee you at noon,ham\n" * 3
    assert [example[1] for example in read(tmp_path, "a.csv", content, label="spam")] == ["spam", "ham"] * 3


def test_a_first_row_that_is_repeated_at_once_is_no_header(tmp_path):
    rows = [("neutral", "ok")] * 3 + [*ROWS * 20]
    content = "".join(f"{label};{text}\n" for label, text in rows)
    assert [example[1:3] for example in read(tmp_path, "a.csv", content)] == rows


def test_a_word_above_numbers_is_a_header_even_beside_prose(tmp_path):
    examples = read(tmp_path, "a.csv", "stars;What did you think?\n" + each("5;{text}\n"))
    assert [example[1:3] for example in examples] == [("5", text) for _, text in ROWS]


def test_a_model_trained_without_a_header_reads_a_first_row_of_prose(tmp_path):
    content = "doc_a\tThe soup was cold\ndoc_b\tWhat a lovely view\n"
    assert len(read(tmp_path, "a.tsv", content, kind="texts", needs_labels=False)) == 2


def test_commas_in_label_first_lines_make_no_table(tmp_path):
    examples = read(tmp_path, "a.txt", "good well, fine\nbad well, foul\n" * 5)
    assert [example.label for example in examples] == ["good", "bad"] * 5


def test_named_columns_win_over_usual_names(tmp_path):
    content = "text,Note,label,Stars\n" + each('x,"{text}",y,{label}\n')
    assert [example[1:3] for example in read(tmp_path, "a.csv", content, text="note", label="stars")] == ROWS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "1\t0.5\tNaN\t2\n2\t-1\t3\tNaN\n"),
        ("a.txt", "  1   5e-1  nan  2\n\n  2  -1  3\n"),
        ("a.csv", "Sensor export;;;\r\n1;0,5;;2\r\n;;;\r\n2;-1;3;\r\n"),
        ("a.csv.gz", "Label,t1,t2,t3\n1,0.5,?,2\n2,-1,3,\n"),
        ("a.csv", "species,t1,t2,t3\n1,0.5,?,2\n2,-1,3,\n"),
        ("a.csv", "0,1,2,3\n1,0.5,,2.0\n2,-1.0,3.0,\n"),
        ("a.ts", "# about\n@problemName x\n@CLASSLABEL TRUE 1 2\n@DATA\n0.5,?,2:1\n\n-1,3:2\n"),
    ],
)
def test_every_layout_of_sequences_gives_the_same_examples(tmp_path, name, content):
    expected = [("1", np.array([[0.5], [NAN], [2]])), ("2", np.array([[-1], [3]]))]
    np.testing.assert_equal([example[1:3] for example in read(tmp_path, name, content)], expected)


def test_channels_and_lengths_in_ts_and_npz(tmp_path):
    expected = [("a", np.array([[1, 4], [2, 5], [3, NAN]])), ("b", np.array([[6, 7]]))]
    x = np.array([expected[0][1], [[6, 7], [NAN, NAN], [NAN, NAN]]])
    np.savez(tmp_path / "nan.npz", X=x, y=["a", "b"])
    x[1, 1:] = 0
    np.savez_compressed(tmp_path / "cut.npz", x=x.swapaxes(1, 2), y=[[b"a"], [b"b"]], lengths=[3, 1])
    for examples in (
        read(tmp_path, "a.ts", "@data\n1,2,3:4,5:a\n6:7:b\n"),
        read(tmp_path, "nan.npz"),
        read(tmp_path, "cut.npz", channels_first=True),
    ):
        np.testing.assert_equal([example[1:3] for example in examples], expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "\n,,\n", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\nfine,a\nfine, too,b\nfine,a\n", "line 3: has 3 cells"),
        ("a.csv", "title,story,label\n" + each('"{text}","{text}",{label}\n'), "'title', 'story'.*--text"),
        ("a.csv", "text,shop,mood\n" + each('"{text}",x,{label}\n'), "'shop', 'mood'.*--label"),
        ("a.csv", "text\nfine\nfoul\n", "could be the label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"\n', "line 2: is no JSON object"),
        ("a.jsonl", json.dumps({"text": ["a", "b"], "label": 1}), "line 1: give 'text' one"),
        ("a.txt", "__label__a x\n__label__a __label__b y\n", "line 2: has 2 labels"),
        ("a.tsv", "1\t2\t3\n1\t2\t3\n2\t4\tfive\n", "line 3: 'five' is no number"),
        ("a.tsv", "1\t2\t3\n1\t2\t3\n2\t4\tinf\n", "line 3: has an infinite value"),
        ("a.csv", "t1,t2,t3,activity\n1,2,0,0\n3,4,1,1\n", "name it with --label"),
        ("a.tsv", "1\t2\t3\n2\t\t\n2\t4\t5\n", "line 2: has no values"),
        ("a.ts", "1,2:a\n", "no line @data"),
        ("a.ts", "@data\n1,2:3,4\n", "line 2: does not end with a colon and a label"),
        ("a.ts", "@data\n?,?:a\n", "line 2: has no values"),
        ("a.ts", "@equalLength true\n@seriesLength 3\n@data\n1,2:a\n", "line 4: has 2 values"),
        ("a.ts", "@timeStamps true\n@data\n(0,1),(1,2):a\n", "time stamps"),
        ("a.ts", "@targetLabel true\n@data\n1,2:0.3\n", "regression"),
        ("a.npz", "text", "cannot be read"),
    ],
)
def test_a_faulty_file_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[1], [1, 2]], object), "y": [0, 1]}, "cannot be read.*pickle"),
        ({"data": np.ones((2, 3)), "y": [0, 1]}, r"holds data float64 \(2, 3\)"),
        ({"x": np.ones((2, 3)), "y": np.eye(2)}, "one label for each"),
        ({"x": np.ones((2, 3)), "y": [0, 1], "lengths": [1, 4]}, "from 1 to 3"),
    ],
)
def test_a_faulty_archive_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.npz")


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't STOP, Straße!", "don ' t stop , strasse !"),
        ("很好吃iPhone12です", "很 好 吃 iphone12 で す"),
        ("ดีมาก", "ด ี ม า ก"),
        ("हिन्दी भाषा 한국어 말", "हिन्दी भाषा 한국어 말"),
        ("cafe\u0301 \uff21\uff22", "café ab"),
    ],
)
def test_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


def test_spellings_of_a_label_are_one_class_unless_told_apart():
    counts = {"Spam": 2, " spam ": 1, "10": 1, "2.0000000e+00": 1, "1": 1, "1.0": 3, "1,0": 1, "-1": 1}
    classes = Classes([], None, exact=False).extended(counts)
    assert classes.names == ["-1", "1", "2", "10", "Spam"]
    assert [classes.number(label) for label in ["SPAM", "+1", "2", "ham"]] == [4, 1, 2, None]
    assert list(map(classes.namer(), ["spam", "Ham", "ham"])) == ["Spam", "Ham", "Ham"]
    assert len(Classes([], None, exact=True).extended(counts)) == len(counts)


@pytest.mark.parametrize(
    ("labels", "levels"),
    [("A:x A:y B:x", 1), ("t:A:x t:B:x", 2), ("topic:a topic:b", None), ("A:x B", None), ("1:30 2:30", None)],
)
def test_levels_are_cut_only_where_every_label_has_them(labels, levels):
    assert coarsest_levels(labels.split()) == levels


def test_public_files(data_dir):
    with pytest.raises(InputError, match=r"line 66: .*--encoding"):
        read(data_dir, "trec/train_5500.label")
    questions = read(data_dir, "trec/train_5500.label", encoding="latin-1")
    assert (len(questions), coarsest_levels({label for _, label, *_ in questions})) == (5452, 1)
    assert [label for _, label, *_ in read(data_dir, "waimai-10k/waimai_10k.csv")] == ["1"] * 4000 + [
        "0"
    ] * 7987
    ts, tsv = (read(data_dir, f"gunpoint/GunPoint_TRAIN.{ending}") for ending in ("ts", "tsv"))
    assert [example.label for example in ts] == [example.label for example in tsv]
    np.testing.assert_allclose([example.content for example in ts], [example.content for example in tsv])
    shapes = [example.content.shape for example in read(data_dir, "japanese-vowels/JapaneseVowels_TEST.ts")]
    assert (len(shapes), min(shapes), max(shapes)) == (370, (7, 12), (29, 12))
