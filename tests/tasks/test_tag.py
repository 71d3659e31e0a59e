"""Taggers from files to predictions."""

import itertools
import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from seqeval.metrics import f1_score

import cellwright as cw
from cellwright.data.tagged import open_tagged
from cellwright.errors import InputError
from cellwright.tasks.model import Files
from cellwright.tasks.tag import Settings, Tagger, network, placement, train
from cellwright.training.loop import Loop

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")

NAMES = Path(__file__).parents[1] / "samples/names.tsv"
TEXT = NAMES.read_text()
SMALL = {"hidden_size": 16, "layers": 1, "embedding_size": 16, "filters": 4, "quiet": True, "device": "cpu"}
WORDS, TAGS = ["Ada", "Stone", "lives", "in", "Oslo", "."], ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]


@pytest.fixture(scope="module", autouse=True)
def no_curves():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "draw_curve", lambda _: None)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tag") / "run"
    train(NAMES, folder, valid=NAMES, epochs=8, learning_rate=0.03, dropout=0.1, **SMALL)
    return folder


@pytest.fixture(scope="module")
def tagger(run):
    return cw.load(run)


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.txt"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def rows(form, *columns):
    return "".join(form.format(*row) + "\n" for row in zip(*columns, strict=True)) + "\n"


def tags_of(text):
    return [[line.split()[-1] for line in block.splitlines()] for block in text.strip().split("\n\n")]


def test_predict_takes_strings_tokens_and_lists_of_them(tagger):
    expected, sentence = list(zip(WORDS, TAGS, strict=True)), "Ada Stone lives in Oslo."
    assert tagger.predict(sentence) == tagger.predict(WORDS) == expected
    assert tagger.predict([sentence] * 2) == tagger.predict([WORDS, sentence]) == [expected] * 2
    assert tagger.predict([[], WORDS, ""]) == [[], expected, []]
    assert tagger.predict("") == tagger.predict([]) == []
    assert tagger.tokenize(sentence) == WORDS


def test_commands(run, cellwright, file):
    status, out, _ = cellwright("evaluate --json", run, NAMES, "--plot", "confusion.svg")
    scores = json.loads(out)
    assert status == 0 and scores["f1"] == scores["accuracy"] == 1 and list(scores["type"]) == ["LOC", "PER"]
    assert Path("confusion.svg").exists()
    assert cellwright("predict", run, NAMES)[:2] == (0, TEXT)
    assert cellwright("predict --plain", run, file("Oslo\nLima\n"))[1].count("\n\n") == 2


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("{0}", "{0}\t{1}"),
        ("{0}\tx", "{0}\tx\t{1}"),
        ("{0} x", "{0} x {1}"),
        ("{0}  x   O ", "{0}  x   {1} "),
        ("{0}\t_", "{0}\t{1}"),
        ('"{0}";', '"{0}";{1}'),
        ("1\t{0}\t_\tX\t_\t_\t0\t_\t_\ta=b", "1\t{0}\t_\tX\t{1}\t_\t0\t_\t_\ta=b"),
    ],
)
def test_predictions_keep_the_format(given, written, tagger, file):
    given, written = (f"-DOCSTART-\n\n# id = 1\n{rows(form, WORDS, TAGS) * 2}" for form in (given, written))
    assert list(tagger.predict_file(file(given))) == written.splitlines()


@pytest.mark.parametrize(
    ("name", "given", "written"),
    [
        ("a.txt", "Ada/_ left/_ Oslo/_", "Ada/B-PER left/O Oslo/B-LOC"),
        ("a.csv", "id,text\n7,Ada left Oslo\n8,", "id,text,tags\n7,Ada left Oslo,B-PER O B-LOC\n8,,"),
        ("a.csv", "text\nAda left Oslo.", "text,tokens,tags\nAda left Oslo.,Ada left Oslo .,B-PER O B-LOC O"),
        ("a.tsv", "7\tAda left Oslo\n9\tTom left", "7\tAda left Oslo\tB-PER O B-LOC\n9\tTom left\tB-PER O"),
        ("a.csv", "text,labels\nAda left,O O", "text,labels\nAda left,B-PER O"),
        ("a.csv", "text,tags\nAda left,N V", "text,tags,predicted_tags\nAda left,N V,B-PER O"),
        ("a.csv", "words\n\"['Ada', 'left']\"", "words,tags\n\"['Ada', 'left']\",\"['B-PER', 'O']\""),
        ("a.csv", "sent_id,word\n1,Ada\n1,left", "sent_id,word,tag\n1,Ada,B-PER\n1,left,O"),
        ("a.csv", "word,tag\nAda,_\n=1+1,_", "word,tag\nAda,B-PER\n'=1+1,O"),
        ("a.csv", "word\nAda\nleft\n\nTom\nleft", "word\ttag\nAda\tB-PER\nleft\tO\n\nTom\tB-PER\nleft\tO"),
        (
            "a.jsonl",
            '{"n": 1.0, "tokens": ["Ada", "left"]}',
            '{"n": 1.0, "tokens": ["Ada", "left"], "tags": ["B-PER", "O"]}',
        ),
        ("a.txt", "Ada left, Tom left\nTom left, Ada left", None),
        (
            "a.conllup",
            "# global.columns = ID FORM\n1-2\tAdaleft\n1\tAda\n2\tleft",
            "# global.columns = ID FORM TAG\n1-2\tAdaleft\t_\n1\tAda\tB-PER\n2\tleft\tO",
        ),
    ],
)
def test_predictions_have_the_shape_of_their_input(name, given, written, tagger, file, monkeypatch):
    names = {"Ada": "B-PER", "Tom": "B-PER", "Oslo": "B-LOC"}
    monkeypatch.setattr(tagger, "_tag", lambda sentences: [names.get(w, "O") for s in sentences for w in s])
    expected = written or "\n".join(tagger.predict_file(file(given, name), plain=True))
    assert "\n".join(tagger.predict_file(file(given, name))) == expected


def test_json_lines_with_numbered_tags_from_training_to_prediction(cellwright, file):
    names = sorted({tag for tags in tags_of(TEXT) for tag in tags})
    records = [
        {
            "id": n,
            "tokens": block.split()[::2],
            "pos_tags": [1] * len(tags),
            "ner_tags": [*map(names.index, tags)],
        }
        for n, (block, tags) in enumerate(zip(TEXT.strip().split("\n\n"), tags_of(TEXT), strict=True))
    ]
    data = file("".join(json.dumps(record) + "\n" for record in records), "data.jsonl")
    command = "train tag --out run --epochs 8 --lr 0.03 --dropout 0.1 --hidden-size 16 --layers 1 --filters 4"
    assert "choose one with --tag-column" in cellwright(command, data)[2]
    errors = cellwright(f"{command} --tag-column ner_tags --tag-names {','.join(names)} --valid", data, data)[
        2
    ]
    assert re.search(r"pos_tags +list +unused\nner_tags +list +target +tags\n.*spans in BIO", errors)
    assert cellwright("predict run --keep id", data)[1] == data.read_text()
    assert "only the columns 'id', 'tokens'" in cellwright("predict run --keep key", data)[2]
    assert "running text, and no columns" in cellwright("predict run --keep id", file("Ada left Oslo."))[2]
    tagged = cellwright("predict run", file(json.dumps({"tokens": WORDS, "pos_tags": [1] * 6})))[1]
    assert json.loads(tagged) == {"tokens": WORDS, "pos_tags": [1] * 6, "ner_tags": TAGS}
    assert cw.load("run").evaluate(data) == cw.load("run").evaluate(NAMES)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--tag-names A,B", "no tag is a number"), ("--tag-column 2", "joined to its tag")],
)
def test_options_that_do_not_suit_the_file_are_refused(option, message, cellwright, file):
    assert message in cellwright(f"train tag --out run {option}", file("a/X b/Y\nc/X d/Y\n"))[2]


def test_a_header_gains_the_new_column(tagger, file):
    lines = tagger.predict_file(file("word,pos\n" + rows("{},x", WORDS)))
    assert list(lines) == ("word,pos,tag\n" + rows("{},x,{}", WORDS, TAGS)).splitlines()


@pytest.mark.parametrize("gap", [" ", "\n", "\n\n"])
@pytest.mark.parametrize("count", [1, 20])
def test_running_text_is_recognised(gap, count, tagger, file):
    lines = tagger.predict_file(file(gap.join(["Ada Stone lives in Oslo."] * count)))
    assert list(lines) == (rows("{}\t{}", WORDS, TAGS) * count).splitlines()


@pytest.mark.parametrize(
    ("line", "trained_on", "is_text"),
    [
        ("Ada lives in Oslo.", (False, 4), True),
        ("Ada Stone lives in Cape Town", (True, 10), True),
        ("Ada NNP", (True, 10), False),
    ],
)
def test_sentences_of_equal_length_are_no_columns(line, trained_on, is_text, file):
    source = open_tagged(file(f"{line}\n" * 12))
    assert placement.is_running_text(source, ["X", "Y"], placement.TrainingFile(*trained_on)) == is_text


def test_unspaced_chinese_is_running_text(tagger, file):
    lines = tagger.predict_file(file("我住在北京\n"))
    assert [line.partition("\t")[0] for line in lines] == [*"我住在北京", ""]


def test_an_unseen_tag_counts_as_wrong(tagger, file, tmp_path):
    changed = TEXT.replace("Oslo\tB-LOC", "Oslo\tB-CITY")
    scores = tagger.evaluate(file(changed))
    assert scores["unknown_tags"] == changed.count("CITY") > 0
    assert scores["f1"] == pytest.approx(f1_score(tags_of(changed), tags_of(TEXT)))
    train(NAMES, tmp_path / "run", valid=file(changed), max_steps=2, **SMALL)
    assert 0 < json.loads((tmp_path / "run/metrics.jsonl").read_text())["valid_loss"] < 3
    with pytest.raises(InputError, match="none of training's"):
        tagger.evaluate(file("a\tNOUN\nb\tVERB\n"))


def test_random_scores_give_only_legal_spans_even_across_windows(tagger, monkeypatch):
    states = len(tagger.tagset.states)
    monkeypatch.setattr(network, "WINDOW", 7)
    monkeypatch.setattr(network, "_MARGIN", 1)
    torch.manual_seed(0)
    monkeypatch.setattr(tagger.network.output, "forward", lambda x: 9 * torch.randn(*x.shape[:2], states))
    tags = [tag for _, tag in tagger.predict(TEXT.split())]
    assert len(set(tags)) > 3
    assert all(before[1:] == tag[1:] for before, tag in itertools.pairwise(["O", *tags]) if tag[0] == "I")


def test_windows_agree_with_the_whole_sentence(tagger, monkeypatch):
    words = TEXT.split()[::2]
    whole = tagger.predict([words, WORDS])
    monkeypatch.setattr(network, "WINDOW", 30)
    monkeypatch.setattr(network, "_TOKENS_AT_ONCE", 300)
    assert tagger.predict([words, WORDS]) == whole


def test_iob1_is_learned_scored_and_written_as_iob1(file, tmp_path):
    sentence = rows("{} {}", ["Tom", "Mei", "Lin", "left", "Oslo"], ["I-PER", "B-PER", "I-PER", "O", "I-LOC"])
    data = file(sentence * 20)
    tagger = train(data, tmp_path / "run", epochs=6, learning_rate=0.05, **SMALL)
    assert tagger.evaluate(data)["type"]["PER"] == {"precision": 1, "recall": 1, "f1": 1, "support": 40}
    assert list(tagger.predict_file(data)) == (sentence * 20).splitlines()


@pytest.mark.parametrize("outside", ["O", "0", "keins"])
def test_entity_tags_without_letters_are_judged_by_f1(outside, file, tmp_path, monkeypatch):
    bare = re.sub(r"\t[BI]-", "\t", TEXT).replace("\n\n", "\nso\tO\nto\tO\nsay\tO\n\n")
    data = file(bare.replace("\tO", f"\t{outside}"))
    tagger = train(data, tmp_path / "run", epochs=5, learning_rate=0.05, **SMALL)
    row = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert row["valid_error"] == 1 - row["valid_f1"]
    true, said = (
        [["O" if tag == outside else f"I-{tag}" for tag in tags] for tags in tags_of(text)]
        for text in (data.read_text(), "\n".join(tagger.predict_file(data)))
    )
    assert tagger.evaluate(data)["f1"] == pytest.approx(f1_score(true, said)) != 0
    monkeypatch.setattr(tagger, "_tag", lambda sentences: [outside] * sum(map(len, sentences)))
    scores = tagger.evaluate(data)
    assert scores["f1"] == 0 and scores["accuracy"] > 0.7 and list(scores["type"]) == ["LOC", "PER"]


def test_copies_of_a_sentence_stay_on_one_side(file):
    sentences = [rows("{} {}", [f"w{n}", "and", f"v{n}"], "XYX") for n in range(50)]
    text = "".join(sentences + [each.upper() for each in sentences] + sentences)
    task = Tagger.prepare(Files(file(text), None, "utf-8"), Settings(), set()).task
    assert len(task._valid) == 15 and not set(task._valid % 50) & set(task._train % 50)


def test_a_header_that_passes_for_a_token_is_pointed_out(file):
    def summary(text, **columns):
        return Tagger.prepare(Files(file(text), None, "utf-8"), Settings(**columns), set()).summary

    headed = "Wort\tArt\n" + TEXT.lower()
    assert "only the first row is tagged 'Art'" in summary(headed)
    assert "Wort    text      text    words\nArt     category  target  tags" in summary(headed, header=True)
    assert "first row" not in summary(headed, word_column="wort", tag_column="art") + summary(TEXT)


def test_the_chosen_column_of_conllu_is_stored(file, tmp_path):
    form = "{}\t{}\t_\tX\t{}\t_\t0\t_\t_\t_"
    tagged, bare = (
        "# text = a\n1-2\tAdaStone" + "\t_" * 8 + "\n" + rows(form, range(1, 7), WORDS, tags)
        for tags in ("NNVPN.", "______")
    )
    train(file(tagged * 20), tmp_path / "run", tag_column=5, epochs=6, learning_rate=0.05, **SMALL)
    tagger = cw.load(tmp_path / "run")
    assert list(tagger.predict_file(file(bare))) == tagged.splitlines()
    assert "f1" not in tagger.evaluate(file(tagged))


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    whole = train(NAMES, tmp_path / "whole", valid=NAMES, epochs=1, **SMALL)
    train(NAMES, tmp_path / "parts", valid=NAMES, epochs=1, max_steps=3, **SMALL)
    parts = train(NAMES, tmp_path / "parts", valid=NAMES, resume=True, quiet=True, device="cpu")
    torch.testing.assert_close(parts.network.state_dict(), whole.network.state_dict(), atol=0, rtol=0)


def test_pretrained_vectors_serve_words_that_training_never_shows(file, tmp_path):
    vectors = file(f"oslo{' 1' * 16}\nBergen{' 2' * 16}\n", "vectors.txt")
    train(NAMES, tmp_path / "run", vectors=vectors, max_steps=1, **SMALL)
    tagger = cw.load(tmp_path / "run")
    embedded = tagger.network.embedding(
        torch.from_numpy(tagger.preprocessing.read(["Oslo", "Bergen"]).numbers)
    )
    assert embedded.mean(1).tolist() == pytest.approx([1, 2], abs=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no tokens"),
        ("a X\n\nb X\n", "holds only the tag 'X'"),
        ("a X\nb Y\n", "has one sentence"),
        ("".join(f"w{n} T{n}\n" for n in range(3001)), "3,001 tags, and the limit is 3,000"),
    ],
    ids=["empty", "one tag", "one sentence", "too many tags"],
)
def test_bad_training_files_get_one_line(text, message, cellwright, file):
    status, out, err = cellwright("train tag --out run", file(text))
    assert status != 0 and not out and message in err and err.count("\n") == 1
    assert not Path("run").exists()


def test_a_dataframe_is_read_as_a_table(tagger):
    sentences = pd.DataFrame({"text": [" ".join(WORDS), "", "Tom left ."]})
    assert tagger.predict(sentences) == tagger.predict([WORDS, [], ["Tom", "left", "."]])
    tokens = pd.DataFrame({"sentence": [1] * 6 + [2] * 6, "word": WORDS * 2, "tag": TAGS * 2})
    assert tagger.predict(tokens) == tagger.predict([WORDS, WORDS])
    assert tagger.evaluate(tokens)["tokens"] == 12


def test_a_validation_file_shares_no_sentence_with_training(file):
    valid = file(TEXT.split("\n\n")[0].upper() + "\n\nZed\tB-PER\nsang\tO\n")
    prepared = Tagger.prepare(Files(NAMES, valid, "utf-8"), Settings(), set())
    assert len(prepared.task._valid) == 1 and "1 sentences of --valid are in training" in prepared.summary


@pytest.mark.parametrize("last", ["0.{n}", "doc{part}"])
def test_a_last_column_of_scores_or_ids_is_not_taken_for_tags(file, last):
    text = "".join(
        "Ada B-PER {0}\nleft O {0}\n\n".format(last.format(n=n % 3, part=n // 9)) for n in range(30)
    )
    with pytest.raises(InputError, match=r"column 3 .* --tag-column"):
        list(open_tagged(file(text)).tagged())


def test_only_a_spreadsheets_guard_loses_its_apostrophe(file):
    words = ["'@ada", "left", "Oslo"]
    for text, name, first in [
        (json.dumps({"tokens": words, "tags": ["O"] * 3}), "t.jsonl", "'@ada"),
        (" ".join(f"{word}/O" for word in words), "t.txt", "'@ada"),
        ("word,tag\n" + "".join(f"{word},O\n" for word in words), "t.csv", "@ada"),
    ]:
        assert next(open_tagged(file(text, name)).tagged())[0] == [first, *words[1:]]
