"""Which column is which, in a training file and in later ones."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cellwright.data.panel import Panel
from cellwright.data.roles import infer
from cellwright.data.schema import Column, Schema
from cellwright.errors import InputError

ROWS = [("good", "Warm, fresh bread today"), ("bad", "It was #1 for dirt"), ("good", "A fine old room")] * 2


def each(pattern):
    return "".join(pattern.format(label=label, text=text, n=n) for n, (label, text) in enumerate(ROWS))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "t.csv").write_text(content, "utf-8", newline="")
        return tmp_path / "t.csv"

    return save


@pytest.fixture
def opened(saved):
    return lambda content, task="classify", **given: infer(
        saved(content), "utf-8", task, SimpleNamespace(**given)
    )


def examples(table, schema):
    return list(table.read(schema.named("target") + schema.named("text")).itertuples(index=False, name=None))


LAYOUTS = [
    "label,text\n" + each('{label},"{text}"\n'),
    "\ufeffReviews of May;\r\n;\r\nREVIEW;Class\r\n" + each("{text};{label}\r\n;\r\n"),
    "id,remark,verdict\n" + each('{n},"{text}",{label}\n'),
    "id,review,category\n" + each('{n},"{text}",{label}\n'),
    each('{label},"{text}"\n'),
    each("{text}\t{label}\n"),
    each("{text}\t{label}\tk{n}\n"),
    "label,text\n\ufefflabel,text\n" + each('{label},"{text}"\nlabel,text\n'),
    "0,1\n" + each('{label},"{text}"\n'),
    ",0,1\n" + each('{n},{label},"{text}"\n'),
    each('{{"id": {n}, "Text": "{text}", "label": "{label}"}}\n\n'),
]
UNUSUAL = [
    "remark|verdict\n" + each("{text}|{label}\n"),
    "Bewertung;Kommentar\n" + each("{label};{text}\n") + "Bewertung;Kommentar\n",
    "評価,レビュー本文\n" + each('{label},"{text}"\n'),
]


@pytest.mark.parametrize("content", LAYOUTS + UNUSUAL)
def test_every_layout_of_texts_gives_the_same_examples(opened, saved, content):
    table, schema = opened(content)
    assert schema.kind == "texts" and examples(table, schema) == ROWS
    stored = Schema.from_json(json.loads(json.dumps(schema.as_json())))
    assert stored == schema
    for later in content, *LAYOUTS:
        assert examples(stored.open(saved(later)), stored) == ROWS


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (("rare", "So so, all in all"), []),
        (("Good", "fine"), []),
        (("rare", "x"), [("rare", "y")]),
        (("question", "a"), [("question", "b")] * 2),
    ],
)
def test_a_first_row_that_could_be_a_header_is_kept(opened, first, last):
    rows = [first, *ROWS * (1 if len(last) > 1 else 200), *last]
    assert examples(*opened("".join(f"{label};{text}\n" for label, text in rows))) == rows


def test_options_settle_a_header(opened):
    content = "sms,spam\n" + "Win a prize today,spam\nSee you at noon,ham\n" * 3
    assert [len(examples(*opened(content, **given))) for given in ({"label": "spam"}, {"header": True})] == [
        6,
        6,
    ]
    assert len(examples(*opened("stars;What did you think?\n" + each("5;{text}\n")))) == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\n", "no rows"),
        ("title,story,label\n" + each('"{text}","{text}",{label}\n'), "'title', 'story'.*--text"),
        ("text,shop,mood\n" + each('"{text}",x,{label}\n'), "'shop', 'mood'.*--label"),
        ("review,category,stars\n" + '"{}",bed,1\n"{}",soup,5\n' * 3, "'category', 'stars'.*--label"),
        ("text\nfine\nfoul\n", "no column of 'text' could be the label"),
        ("name,x,z,label\n" + "".join(f"n{n},{n / 7},{n * n},a\n" for n in range(30)), "--text.*--series"),
    ],
)
def test_what_reads_two_ways_is_asked(opened, content, message):
    with pytest.raises(InputError, match=message):
        opened(content)


def roles(schema):
    return " ".join(column.role for column in schema.columns)


def test_tables_of_measurements(opened):
    rows = [(n, n * n % 31 / 7, n * n % 37, n // 10 % 2) for n in range(40)]
    dated = "".join(f"2024-01-01 1:{n:02}:00,{x},{z},{y}\n" for n, x, z, y in rows)
    assert roles(opened("date,temp,light,on\n" + dated, label="on")[1]) == "time input input target"
    long = "".join(f"{n // 10},{n % 10},{x},{y}\n" for n, x, _, y in rows)
    assert roles(opened("series_id,t,ax,label\n" + long)[1]) == "series time input target"
    assert (
        roles(opened("engine,age,ax,life\n" + long, "regress", target="life")[1])
        == "series input input target"
    )
    for header in "", "species,t1,t2,t3\n":
        schema = opened(header + "".join(f"{y},{x},{z},{x}\n" for _, x, z, y in rows))[1]
        assert (schema.kind, roles(schema)) == ("rows", "target input input input")


def test_several_texts_and_labels(opened):
    content = "title,story,joy,fear\n" + each('"{text}","{text}",0,1\n')
    assert roles(opened(content, text=["title", "story"], multi_label=True)[1]) == "text text target target"


def test_later_texts_need_no_labels(opened, saved):
    schema = opened(LAYOUTS[0])[1]
    for content in "text\nfine\n\nfoul\n", "id,review\n1,fine\n2,\n3,foul\n":
        assert list(schema.open(saved(content), needs_target=False).read()["text"]) == ["fine", "", "foul"]
    with pytest.raises(InputError, match="line 1: may be a header or a row of data"):
        schema.open(saved("remark\nIt was fine\n"), needs_target=False)


def test_an_index_of_times_stands_for_the_time_columns(opened):
    schema = opened("year,month,y\n2020,1,5\n2020,2,3\n2020,3,4\n", "forecast", target="y")[1]
    frame = pd.DataFrame({"y": [1.5, 2]}, pd.period_range("2021-01", periods=2, freq="M"))
    assert schema.open(frame).read()["year"].str[:10].tolist() == ["2021-01-01", "2021-02-01"]


def test_the_printed_schema_is_short_and_inert():
    columns = [Column("a\x1b[2J", "time", "time"), *(Column(f"s{n}", "number", "target") for n in range(500))]
    assert Schema(columns).describe().split("\n") == [
        "column            type    role",
        "a\\x1b[2J          time    time",
        "s0 to s499 (500)  number  target",
    ]


@pytest.fixture
def inferred(opened):
    """The role of each column of a table of four machines, after some columns are added or changed."""

    def roles_of(change, task="classify", index=False, **given):
        random, count = np.random.default_rng(0), 120
        table = pd.DataFrame(
            {"unit": np.arange(count) // 30, "date": [*pd.date_range("2024", periods=30)] * 4}
        )
        table["heat"], table["load"] = random.normal(20, 3, (2, count)).round(2)
        table["y"] = random.choice(["hot", "ok"], count) if task == "classify" else random.random(count) + 1
        schema = opened(change(table).to_csv(index=index), task, **{"target": "y"} | given)[1]
        return {column.name: f"{column.type} {column.role}" for column in schema.columns}

    return roles_of


def test_a_few_remarks_do_not_make_a_table_of_texts(inferred):
    remarks = [f"checked by crew {n}" * (n % 40 == 0) for n in range(120)]
    for name in "notes", "comment":
        found = inferred(lambda t: t.assign(**{name: remarks}))  # noqa: B023
        assert (found["heat"], found[name]) == ("number input", "text unused")


def test_ids_and_row_numbers_are_no_measurements(inferred):
    ids = {"recordId": np.arange(120) * 3, "n": np.arange(120), "crew_id": np.arange(120) % 3}
    found = inferred(
        lambda t: t.assign(**ids, file_id=t.unit * 7).sample(frac=1, random_state=0), series="unit"
    )
    assert [found[name].split()[1] for name in ("recordId", "n", "file_id")] == ["unused"] * 3
    assert found["crew_id"] == "category input"
    assert inferred(lambda t: t.sample(frac=0.9, random_state=0), index=True)["1"] == "number unused"


def test_a_column_that_restates_the_target_is_no_input(inferred):
    def coded(t):
        return t.assign(code=(t.y == "hot") * 1, word=t.y.str[0], light=(t.y == "hot") * 400)

    found = inferred(coded)
    assert [found[name].split()[1] for name in ("code", "word", "light")] == ["unused", "unused", "input"]
    assert inferred(coded, categorical="code")["code"] == "category input"
    found = inferred(lambda t: t.assign(copy=t.y, log_y=np.log(t.y), y_lag=t.y.shift(), x=2 * t.y), "regress")
    assert [found[n].split()[1] for n in ("copy", "log_y", "y_lag", "x")] == ["unused"] * 2 + ["input"] * 2


def test_series_that_take_turns_are_not_read_as_one(inferred):
    def log(t):
        return t.assign(date=t.date + pd.to_timedelta(t.unit, "min")).sort_values("date")

    for change in log, lambda t: log(t).drop(columns="date"):
        with pytest.raises(InputError, match="give --series unit, or --series none"):
            inferred(change)


@pytest.mark.parametrize(("start", "step", "jitter"), [(1.7e9, 60, 500), (0, 0.02, 0.005)])
def test_uneven_times_are_found_in_shuffled_rows(inferred, start, step, jitter):
    times = start + np.arange(120) % 30 * step + np.random.default_rng(0).random(120) * jitter
    found = inferred(lambda t: t.drop(columns="date").assign(time=times).sample(frac=1), series="unit")
    assert found["time"] == "time time"


def test_numbered_sensors_are_no_steps(opened):
    rows = "".join(f"{n % 2},{n * n % 31 / 7},{n * n % 37}\n" for n in range(40))
    assert [opened(f"label,{x}1,{x}2\n{rows}")[1].kind for x in ("s", "sensor_", "t")] == [
        "series",
        "series",
        "rows",
    ]


def test_options_take_the_numbers_of_named_columns(opened):
    content = "title,story,joy,fear\n" + each('"{text}","{text}",False,True\n')
    assert roles(opened(content, text=["1", "2"], multi_label=True)[1]) == "text text target target"


def test_the_training_step_settles_the_order_of_later_dates(opened, saved):
    schema = opened("date,y\n2024-03-01,1\n2024-03-02,5\n2024-03-03,2\n", "forecast", target="y")[1]
    later = Panel.read(schema.open(saved("date,y\n04/01/2024,1\n04/02/2024,2\n")), schema)
    assert str(later.times.local[1]).startswith("2024-04-02")
