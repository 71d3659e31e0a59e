"""Column files as people save them, span schemes, and running text."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from seqeval.metrics import accuracy_score, classification_report

from cellwright.data.sentences import split_sentences
from cellwright.data.spans import mark_spans, outside_tag
from cellwright.data.spool import Numbering
from cellwright.data.tagged import Request, open_tagged
from cellwright.errors import InputError
from cellwright.tasks.tag.scoring import Tally
from cellwright.tasks.tag.tagset import Tagset

SENTENCES = [
    [("#", "O"), ("1,000", "B-NUM"), (",", "O"), ('"', "O"), ("word", "O"), (";", "O")],
    [("#tag", "B-ORG"), ("NA", "I-ORG"), ("-", "O"), ("café", "B-LOC")],
    [("It", "O"), ("rains", "O"), ("in", "O"), ("Oslo", "B-LOC")],
] * 2


def joined(separator="\t", gap="", sentences=SENTENCES):
    return "".join("".join(separator.join(row) + "\n" for row in s) + gap + "\n" for s in sentences)


def spreadsheet(delimiter, heading=(), rows=None, **options):
    text = io.StringIO()
    rows = rows or [row for sentence in SENTENCES for row in [*sentence, ("", "")]]
    csv.writer(text, delimiter=delimiter, **options).writerows([*heading, *rows])
    return text.getvalue()


def conllu(sentence):
    rows = [f"{n}\t{word}\t_\t{tag}\tx\t_\t0\t_\t_\t_" for n, (word, tag) in enumerate(sentence, 1)]
    rows[1:1] = ["1.1\tgone\t_\tO" + "\t_" * 6, "2-3\tboth" + "\t_" * 8]
    return "\n".join(["# a remark", "# text = a b", *rows, "", ""])


NUMBERED = [(n, place, *row) for n, s in enumerate(SENTENCES, 1) for place, row in enumerate(s, 1)]
TOKENS = pd.DataFrame(NUMBERED, columns=["sentence_id", "n", "word", "label"])
LISTS = pd.DataFrame([[*map(list, zip(*s, strict=True))] for s in SENTENCES], columns=["tokens", "ner_tags"])
TEXTS = LISTS.map(" ".join).set_axis(["text", "labels"], axis=1)
SAVED = {
    "tabs": joined(),
    "spaces": joined(" "),
    "aligned": joined("   "),
    "mixed": joined().replace("rains\t", "rains ").replace("in\t", "in\t\t"),
    "windows": "\ufeff" + joined().replace("\n", "\r\n"),
    "no last break": joined().rstrip(),
    "tab breaks": joined(gap="\t"),
    "wide breaks": "\n\n" + joined(" ", " \n"),
    "trailing tabs": joined().replace("\n", "\t\n"),
    "documents": joined(" x ", "\n-DOCSTART- -X- O\n"),
    "comments": "# id = 1\n" + joined(gap="\n# sent_id = 2\n# some remark here"),
    "header": "Token\tNER\n" + joined(),
    "foreign header": "Wort Etikett\n" + joined(" "),
    "capital header": "TERM LABEL\n" + joined(" "),
    "title": "Our tagged news, 2nd edition\n" + joined(),
    "spaced title": "Our tagged news\n\n" + joined(" "),
    "commas": spreadsheet(","),
    "double-spaced": spreadsheet(",", lineterminator="\r\r\n"),
    "semicolons": spreadsheet(";", [("Tagged news", ""), ("", ""), ("WORD", "TAG")]),
    "quoted": spreadsheet(",", [("word", "tag")], quoting=csv.QUOTE_ALL),
    "quoted tabs": spreadsheet("\t", quoting=csv.QUOTE_ALL),
    "sheet's tabs": spreadsheet("\t", [("Tagged news", "")]),
    "sentence numbers": spreadsheet(",", [("sentence_id", "n", "word", "label")], NUMBERED),
    "an empty row": spreadsheet(",", [("Sent", "n", "Word", "Tag")], [*NUMBERED[:2], (), *NUMBERED[2:]]),
    "first rows numbered": spreadsheet(
        ",", [("Sentence #", "Word", "Tag")], [(f"Sentence: {n}" * (p == 1), *r) for n, p, *r in NUMBERED]
    ),
    "token numbers": joined(sentences=[[(str(n), *row) for n, row in enumerate(s, 1)] for s in SENTENCES]),
    "conllu": "".join(map(conllu, SENTENCES)),
    "conllu plus": "# global.columns = FORM ID NE\n"
    + joined(
        sentences=[[(w, str(n), t) for n, (w, t) in enumerate(s, 1)] + [("x", "1-2", "_")] for s in SENTENCES]
    ),
    "sentence numbers of another name": spreadsheet(";", [("Satz", "Nr", "Wort", "Art")], NUMBERED),
    "unnamed sentence numbers": spreadsheet("\t", rows=[(n, *row) for n, _, *row in NUMBERED]),
    "documents and sentences": spreadsheet(
        ",", [("doc", "s", "token", "ner")], [(f"d{(n - 1) // 3}", (n - 1) % 3, *r) for n, _, *r in NUMBERED]
    ),
    "spaced sentence numbers": spreadsheet(" ", [("sentence_id", "n", "word", "label")], NUMBERED),
    "slashes": "".join(" ".join(map("/".join, s)) + "\n" for s in SENTENCES),
    "indented slashes": "".join("\n\t" + " ".join(map("/".join, s)) + " \n" for s in SENTENCES),
    "underscores": "".join(" ".join(map("_".join, s)) + "\n" for s in SENTENCES),
    "a slash a line": joined("/"),
    "json lines": LISTS.assign(id=range(6), text=TEXTS.text).to_json(orient="records", lines=True),
    "json texts": TEXTS.to_json(orient="records", lines=True),
    "json tokens": TOKENS.to_json(orient="records", lines=True),
    "sentence rows": TEXTS.to_csv(index=False),
    "sentence rows without a header": TEXTS.to_csv(sep="\t", index=False, header=False),
    "tags first": TEXTS.iloc[:, ::-1].set_axis(["Marken", "Satz"], axis=1).to_csv(sep=";"),
    "tags between commas": TEXTS.assign(labels=LISTS.ner_tags.str.join(",")).to_csv(index=False),
    "named sentences": pd.DataFrame(
        {
            "Sentence #": [f"Sentence {n} of {n + 9}" for n in range(6)],
            "Sentence": TEXTS.text,
            "Tag": LISTS.ner_tags,
        }
    ).to_csv(index=False),
    "python lists": LISTS.to_csv(),
    "numpy lists": LISTS.map(np.array).to_csv(index=False),
    "json lists": LISTS.map(json.dumps).to_csv(index=False, sep="\t"),
}


@pytest.fixture
def opened(tmp_path):
    def open_(text, *names, name="data.gz", **options):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
        return open_tagged(tmp_path / name, Request("utf-8", *names, **options))

    return open_


def pairs(source):
    return [list(zip(*sentence, strict=True)) for sentence in source.tagged()]


def retagged(source, tag="NEW"):
    sentences = source.untagged(source.columns.tags, "tag", str.split)
    return [line for words, with_tags in sentences for line in with_tags([tag] * len(words))]


RETAGGED = [[(word, "NEW") for word, _ in sentence] for sentence in SENTENCES]


@pytest.mark.parametrize("form", SAVED)
def test_every_form_reads_alike_and_takes_new_tags_in_place(form, opened):
    assert pairs(opened(SAVED[form])) == SENTENCES
    written = retagged(opened(SAVED[form]))
    assert len(written) == len(SAVED[form].splitlines()) - (form == "an empty row")
    assert pairs(opened("\n".join(written))) == RETAGGED


@pytest.mark.parametrize("ending", ["xlsx", "parquet"])
@pytest.mark.parametrize("frame", [TOKENS, LISTS, TEXTS], ids=["tokens", "lists", "texts"])
def test_workbooks_and_parquet_come_back_as_text(frame, ending, tmp_path, opened):
    path = tmp_path / f"data.{ending}"
    frame.to_excel(path) if ending == "xlsx" else frame.to_parquet(path)
    assert pairs(open_tagged(path)) == SENTENCES
    assert pairs(opened("\n".join(retagged(open_tagged(path))))) == RETAGGED


@pytest.mark.parametrize("header", [False, ["Wort", "Art"]])
def test_empty_rows_end_the_sentences_of_a_workbook(header, tmp_path, opened):
    frame = pd.DataFrame([row for sentence in SENTENCES for row in [*sentence, ("", "")]])
    frame.to_excel(path := tmp_path / "data.xlsx", header=header, index=False)
    assert pairs(open_tagged(path)) == SENTENCES
    assert pairs(opened("\n".join(retagged(open_tagged(path))))) == RETAGGED


def test_numbered_tags_take_their_names_from_the_option_or_from_parquet(opened, tmp_path):
    names = ["O", "B-NUM", "B-ORG", "I-ORG", "B-LOC"]
    frame = LISTS.assign(ner_tags=[[*map(names.index, tags)] for tags in LISTS.ner_tags])
    text = frame.to_json(orient="records", lines=True)
    assert pairs(opened(text))[1][:2] == [("#tag", "2"), ("NA", "3")]
    assert pairs(opened(text, tag_names=names)) == pairs(opened(frame.to_csv(), tag_names=names)) == SENTENCES
    with pytest.raises(InputError, match="has the tag 4, but the names are for 0 to 3"):
        pairs(opened(text, tag_names=names[:4]))
    features = {"ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"}}
    table = pa.table(frame).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet")
    assert pairs(open_tagged(tmp_path / "data.parquet")) == SENTENCES


def test_quotes_between_tabs_belong_to_the_token(opened):
    sentences = [[('"a"', "O"), ('"', "O"), ('""', "O")], *SENTENCES]
    assert (
        pairs(opened("".join(map(conllu, sentences))))
        == pairs(opened(joined(sentences=sentences)))
        == sentences
    )


def test_tables_between_tabs_may_be_written_without_quoting(opened):
    sentences = [*SENTENCES, [('"', "O"), ('""', "O"), ('"', "O")]]
    tokens = "".join(f"{n}\t{word}\t{tag}\n" for n, s in enumerate(sentences) for word, tag in s)
    rows = "".join("\t".join(map(" ".join, zip(*s, strict=True))) + "\n" for s in sentences)
    assert pairs(opened(tokens)) == pairs(opened(rows)) == sentences


def test_columns_by_name_or_number(opened):
    assert pairs(opened(SAVED["conllu"], "Lemma", "XPOS"))[2] == [("_", "x")] * 4
    assert pairs(opened("O a b\nX c d\n", "3", "1")) == [[("b", "O"), ("d", "X")]]
    assert pairs(opened("p;q;r\nO;New York;b\nX;is;c\n", "q", "p")) == [[("New York", "O"), ("is", "X")]]


def test_odd_tokens_between_tabs(opened):
    sentences = [[("form", "B-CLASS"), ('""', "O"), (" ", "O"), ("New York", "B-CLASS")], *SENTENCES] * 2
    assert pairs(opened(joined(sentences=sentences))) == sentences


def test_a_tag_stays_text_in_a_spreadsheet(opened):
    row = retagged(opened("a,X\nb,Y\n"), "=1,2")[0]
    assert row == 'a,"\'=1,2"' and pairs(opened(row)) == [[("a", "=1,2")]]


@pytest.mark.parametrize(
    ("name", "text", "written"),
    [
        ("a.txt", 'word,x,tag\n=1+1,"@a,b",_\n-5,+x,_', "word,x,tag\n'=1+1,\"'@a,b\",NEW\n-5,'+x,NEW"),
        ("a.tsv", "=1+1\t_\n-5\t_", "'=1+1\tNEW\n-5\tNEW"),
        ("a.csv", "text,tags\n=1+1 -5,_ _", "text,tags\n'=1+1 -5,NEW NEW"),
        ("a.csv", "sentence,word,tag\n1,=1+1,_\n1,-5,_", "sentence,word,tag\n1,'=1+1,NEW\n1,-5,NEW"),
        ("a.conll", "=1+1\t_\n-5\t_", "=1+1\tNEW\n-5\tNEW"),
    ],
)
def test_a_formula_stays_text_in_a_spreadsheet_and_is_read_back(name, text, written, opened):
    assert "\n".join(retagged(opened(text, name=name))) == written
    assert pairs(opened(written, name=name)) == [[("=1+1", "NEW"), ("-5", "NEW")]]


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("", (), "holds no tokens"),
        ("\n \n", (), "holds no tokens"),
        ("a\nb\n", (), "no column of tags"),
        (joined().replace("rains\tO", "rains"), (), "line 14: has 1 column where other rows have 2"),
        (joined(" ").replace("It O", "#It"), (), "line 13: has 1 column"),
        ("Oslo\n" + joined(), (), "line 1: has 1 column"),
        ("Oslo\t\n" + joined(), (), "line 1: has no tag"),
        ("New York B-LOC\n" + joined(" "), (), "line 1: has 3 columns"),
        (spreadsheet(",").replace("rains", "1,5"), (), "line 14: has 3 columns"),
        (spreadsheet(",").replace("rains", ""), (), "line 14: has no word"),
        (SAVED["conllu"].replace("\trains\t_", "\trains"), (), "line 26: has 9 columns"),
        (joined(), (None, "3"), "has no column 3; give --tag-column a number from 1 to 2"),
        (SAVED["header"], ("token", "pos"), "one of 'Token', 'NER'"),
        ("".join(f"{'XO'[n % 2]} w{n}\n" for n in range(20)), (), "may be the words; give --word-column"),
        (SAVED["slashes"].replace("rains/O", "rains"), (), "line 3: has 4 words and 3 tags"),
        (SAVED["sentence rows"].replace("It rains", "Rain"), (), "line 4: has 3 words and 4 tags"),
        (SAVED["sentence numbers"].replace("rains", ""), (), "line 13: has no word"),
        (SAVED["json lines"].replace('"B-NUM"', "null"), (), "line 1: has 6 words and 5 tags"),
        (
            LISTS.assign(pos_tags=LISTS.ner_tags).to_csv(),
            (),
            "'ner_tags', 'pos_tags'; choose one with --tag-column",
        ),
        (LISTS[["tokens"]].to_json(orient="records", lines=True), (), "no column of tags"),
    ],
)
def test_faults_name_their_place(text, names, message, opened):
    with pytest.raises(InputError, match=message):
        pairs(opened(text, *names))


def test_an_endless_sentence_is_cut_or_refused(opened, monkeypatch):
    monkeypatch.setattr("cellwright.data.tagged.source.LONGEST_SENTENCE", 10)
    assert [len(words) for words, _ in opened("a X\n" * 11).tagged(cut_at=4)] == [4, 4, 3]
    with pytest.raises(InputError, match="line 11: is in a sentence of over 10 tokens"):
        pairs(opened("a X\n" * 11))


@pytest.mark.parametrize(
    ("name", "sentences", "tokens"),
    [
        ("ud-english-ewt/en_ewt-ud-dev.conllu.gz", 2001, 25_147),
        ("ud-chinese-gsdsimp/zh_gsdsimp-ud-dev.conllu.gz", 500, 12_663),
        ("conll2000/train.txt.gz", 8936, 211_727),
        ("wnut17/wnut17train.conll", 3394, 62_730),
        ("wnut17/emerging.test.annotated", 1287, 23_394),
    ],
)
def test_public_files_have_their_published_counts(name, sentences, tokens, data_dir):
    lengths = [len(words) for words, _ in open_tagged(data_dir / name).tagged()]
    assert (len(lengths), sum(lengths)) == (sentences, tokens)


@pytest.mark.parametrize(
    ("scheme", "text"),
    [
        ("BIO", "B-X I-X I-X B-X O B-Y B-X I-X"),
        ("IOB1", "I-X I-X I-X B-X O I-Y I-X I-X"),
        ("IO", "I-X I-X I-X O O I-Y I-X I-X"),
        ("BIOES", "B-X I-X E-X S-X O S-Y B-X E-X"),
        ("BILOU", "b_x i_x l_x u_x o u_y b_x l_x"),
        ("BMES", "B M E S S S B E"),
        ("IOE2", "I-X I-X E-X E-X O E-Y I-X E-X"),
        ("IOE1", "I-X I-X E-X I-X O I-Y I-X I-X"),
        (None, "NOUN X B I S ADJ X X"),
    ],
)
def test_each_scheme_is_recognised_and_written_back(scheme, text):
    numbering, tags, lengths = Numbering(), text.split() * 2, np.array([8, 8])
    numbers = numbering(tags)
    tagset = Tagset.build(numbering.types(), [(numbers, lengths)])
    states = tagset.encoder(numbering.types())(numbers, lengths)
    assert tagset.scheme == scheme and tagset.write(states, lengths) == tags
    assert tagset.allowed()[[-1, *states[:8]], [*states[:8], -1]].all()


def test_letters_alone_do_not_make_spans():
    assert not any(map(mark_spans, ["LU", "BS", "SO", ["S-BAR", "NP"], ["B-X", "N", "V", "A"]]))


def test_parts_of_speech_have_no_outside_tag():
    assert outside_tag({"N": 40, "V": 30, "O": 7, "D": 23}) is None  # O for pronouns
    assert outside_tag({"0": 20, "1": 18, "2": 17, "3": 16, "4": 15}) is None
    assert outside_tag({"STREET": 50, "CITY": 30, "O": 20}) == "O"


@pytest.mark.parametrize("letters", ["BI", "BIES"])
def test_scores_match_seqeval_even_on_illegal_tags(letters):
    draw, tags = random.Random(0), ["O", *(f"{letter}-{kind}" for letter in letters for kind in ("X", "Y-Z"))]
    true = [draw.choices(tags, k=draw.randint(1, 9)) for _ in range(300)]
    said = [[tag if draw.random() < 0.7 else draw.choice(tags) for tag in sentence] for sentence in true]
    tally, report = Tally(spans=True), classification_report(true, said, output_dict=True)
    tally.add(*([tag for s in side for tag in s] for side in (true, said)), np.array([*map(len, true)]))
    for name, row in (tally.table()["type"] | {"micro avg": tally.scores()}).items():
        expected = [report[name][key] for key in ("precision", "recall", "f1-score")]
        assert [row["precision"], row["recall"], row["f1"]] == pytest.approx(expected)
    assert tally.scores()["accuracy"] == pytest.approx(accuracy_score(true, said))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Lee didn't pay $3,000.50. She left!", "Dr. Lee did n't pay $ 3,000.50 . | She left !"),
        ('"Go," I said (in the U.S.). "No." Fine', '" Go , " I said ( in the U.S. ) . | " No . " | Fine'),
        ("See https://a.org/x?y=1, or me@b.co... #ok", "See https://a.org/x?y=1 , or me@b.co ... #ok"),
        ("我爱Python。你好", "我 爱 Python 。 | 你 好"),
        ("我们 喜欢 北京 。", "我们 喜欢 北京 。"),
        ("हिन्दी भाषा, well-known :-)", "हिन्दी भाषा , well-known :-)"),
    ],
)
def test_running_text(text, expected):
    assert " | ".join(map(" ".join, split_sentences(text, known={":-)"}))) == expected
