import csv
import gzip
import io
import random

import pandas as pd
import pytest

from cellwright.data import delimited
from cellwright.data.numbers import number
from cellwright.data.table import Table, csv_line, csv_rows
from cellwright.errors import InputError


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return Table.open(tmp_path / "t.csv", **options)

    return read


def cells(table):
    """Read in one piece and in many, with and without the quick parser, which must agree."""
    whole = table.read()
    for size, parse in (20, delimited.Delimited._parse), (1 << 20, lambda *_: None):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delimited, "_PIECE", size)
            patch.setattr(delimited, "_PIECE_A_COLUMN", 1)
            patch.setattr("cellwright.data.text.BLOCK_CHARACTERS", 64 if len(whole) < 200 else 4096)
            patch.setattr(delimited.Delimited, "_parse", parse)
            pd.testing.assert_frame_equal(pd.concat(table.chunks()), whole, check_index_type=False)
    return whole.to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,x\n2,y\n",
        "\ufeffa;b\r\n1;x\r\n2;y",
        "a\tb\n1\tx\n2\ty\n",
        "a | b\n1 | x\n2 | y\n",
        "sep=;\na;b\n1;x\n2;y\n",
        "Sales\n\na,b\n1,x\n2,y\n",
        "Sales;;\n;;\na;b;\n1;x;\n;;\n2;y;\n;;\n",
        "Sales, by day, in all\na,b\n1,x\n2,y\n",
        '"Sales" by day\na,b\n1,x\n2,y\n',
        '"a", "b"\n"1", "x"\n\n"2", "y"\n',
        "a,b\n1,x,\n2,y,\n",
        "a,b,,\n1,x\n2,y\n",
        "a,b\n1,x\n\ufeffa,b\n2,y\n",
        "  a   b\n  1   x \n  2   y\n",
        '"a" "b"\n1 "x"\n2 "y"\n',
    ],
)
def test_ways_of_saving_one_table(table, text):
    read = table(text)
    assert (read.names, cells(read)) == (["a", "b"], [["1", "x"], ["2", "y"]])


def test_an_expected_name_finds_the_header_below_notes_as_wide_as_it(table):
    read = table("Station;Kiel\nHeight;12\nday;Rain\n1;0,5\n2;1,5\n", expect=["rain"])
    assert (read.names, cells(read)) == (["day", "Rain"], [["1", "0,5"], ["2", "1,5"]])


def test_an_expected_name_among_the_values_is_no_header(table):
    read = table("pos\tgood\nneg\ttext\nneg\tbad\npos\tfine\n", usual=["text"])
    assert not read.has_header and len(cells(read)) == 4


@pytest.mark.parametrize(
    ("text", "names"),
    [("1,good\n0,bad\n", ["1", "2"]), ("p,good\nn,bad\np,ok\n", ["1", "2"]), (",v\n0,5\n1,6\n", ["1", "v"])],
)
def test_telling_whether_there_is_a_header(table, text, names):
    assert table(text).names == names


def test_one_column(table):
    assert cells(table('v\n1,5\n2,25\nNA\n""\n3\n')) == [["1,5"], ["2,25"], ["NA"], [""], ["3"]]
    assert cells(table('text\nyes, well\n"a\nb"\nno\nfine\n')) == [["yes, well"], ["a\nb"], ["no"], ["fine"]]


@pytest.mark.parametrize("separator", ",;\t|")
def test_reads_what_the_csv_module_writes(table, separator):
    draw = random.Random(0)
    rows = [[str(n), "x" + "".join(draw.choices('ab ,;|"\n', k=draw.randrange(9))) + "y"] for n in range(300)]
    rows = [[n, text.replace("|", "/")] for n, text in rows] + [["long", "z" * 200_000]]
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["n", "text"], *rows])
    assert cells(table(text.getvalue())) == rows


def test_rows_know_their_lines(table):
    assert list(table('Title\na,b\n1,"x\n\ny"\n\n2,z\n3,z\n').read().index) == [3, 7, 8]


@pytest.mark.parametrize("odd", ["", ",", " ,\u00a0", "7,é😀", "7,x,", '7,"x\ny"'])
def test_an_odd_row_far_down(table, odd):
    assert len(cells(table("a,b\n" + "1, x\n" * 3000 + odd + "\n2,y" * 3000))) == 6000 + ("7" in odd)


def test_stray_quotes_in_tabbed_text_stay_text(table):
    texts = ['"well', "so", 'it is 5"', '"a" b', 'c "d"', '"never closed', "end"]
    assert cells(table("n\tt\n" + "".join(f"1\t{text}\n" for text in texts))) == [["1", t] for t in texts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n;;\n", "is empty"),
        ('a,b\n1,x\n2,"y\n3,z\n4,z\n', "line 3: a quoted cell"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "line 2: a quoted cell"),
        ("a,b\n1,x\n2\n3,z\n4,z\n", "line 3: has 1 cells"),
        ("a,b\n1,x,y\n2,y\n3,z\n", "line 2: has 3 cells"),
    ],
)
def test_faults_name_their_line(table, text, message):
    with pytest.raises(InputError, match=message):
        cells(table(text))


def test_finding_columns(table):
    read = table(" Oil  Temp ,x,X,y,y\n1,2,3,4,5\n")
    assert [read.find(name) for name in ("oil temp", "X", "no")] == ["Oil  Temp", "X", None]
    with pytest.raises(InputError, match="no column 'z', only 'Oil  Temp', 'x'"):
        read.column("z")
    with pytest.raises(InputError, match="2 columns called 'y'"):
        read.column("y")


def test_gzip(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    assert cells(Table.open(tmp_path / "t.csv.gz")) == [["1", "2"]]


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ("-1.5e3", -1500, None),
        ("1,5", None, 1.5),
        ("1,234", 1234, 1.234),
        ("0,234", None, 0.234),
        ("1.234,5 €", None, 1234.5),
        ("-$1,234.50", -1234.5, None),
        ("1\u202f234", 1234, 1234),
        ("12,34,567", 1234567, None),
        ("(12)", -12, -12),
        ("\u22123 %", -3, -3),
        ("1e999", None, None),
        ("1_0", None, None),
        ("1.2.3", None, None),
    ],
)
def test_numbers(text, with_point, with_comma):
    assert (number(text, "."), number(text, ",")) == (with_point, with_comma)


def test_written_text_is_no_formula():
    line = csv_line(["=1+1", " @x", "-1", -2.5, "a,b", "-1+A1", "c\nd"])
    assert next(csv.reader([line])) == ["'=1+1", "' @x", "-1", "-2.5", "a,b", "'-1+A1", "c\nd"]


def test_one_column_keeps_its_inner_empty_rows_and_its_commas(table):
    read = table("text\nyes, well\n\n\nno, badly\nso, so\n\n\n", usual=["text"])
    assert cells(read) == [["yes, well"], [""], [""], ["no, badly"], ["so, so"]]


@pytest.mark.parametrize("separator", ", \t")
def test_row_names_of_r(table, separator):
    read = table('"t","y"\n"1",1,2\n"2",2,4\n"3",3,4\n'.replace(",", separator))
    assert (read.names, cells(read)[1]) == (["1", "t", "y"], ["2", "2", "4"])


FRAME = pd.DataFrame(
    {"id": ["007", "NA", "x"], "n": [1, 2, 3], "v": [0.25, None, 1e-7], "on": [True, False, True]}
)


def save_workbook(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="Blank")
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["B1"] = "A title"


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.XLSX", save_workbook),
        ("t.parquet", pd.DataFrame.to_parquet),
        ("t.jsonl.gz", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
        ("t.json", lambda frame, path: frame.to_json(path, orient="records")),
        ("t.json", lambda frame, path: frame.to_json(path, orient="records", indent=2)),
        ("frame", None),
    ],
)
def test_other_formats_give_the_same_table(tmp_path, name, save):
    if save:
        save(FRAME, lower := tmp_path / name.lower())
        lower.rename(tmp_path / name)
    read = Table.open(tmp_path / name if save else FRAME).read()
    assert list(read) == list(FRAME) and list(read["id"]) == list(FRAME["id"])
    assert list(read["n"]) == ["1", "2", "3"] and list(read["on"].str.lower()) == ["true", "false", "true"]
    assert [float(cell) if cell else None for cell in read["v"]] == [0.25, None, 1e-7]


def test_one_of_several_sheets_must_be_named(tmp_path):
    with pd.ExcelWriter(file := tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="A", index=False)
        FRAME[["n"]].to_excel(book, sheet_name="B", index=False)
    with pytest.raises(InputError, match="sheets 'A', 'B'; train with --sheet"):
        Table.open(file)
    assert Table.open(file, sheet="b").names == ["n"]
    assert Table.open(file, expect=["V"]).names == list(FRAME)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.jsonl"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("a,b\n")
    with pytest.raises(InputError, match=f"{name}.*is no "):
        Table.open(tmp_path / name)


def test_rows_are_written_as_single_lines_are():
    rows = [["a", "-1.5"], ["=1+1", 'say "x"'], ["", "a,b"], ["\u00a0@x", "two\nlines"]]
    assert csv_rows(pd.DataFrame(rows)) == list(map(csv_line, rows))


@pytest.mark.parametrize(
    "notes", ["\nSource: the plant\n", ',\nAll values are rounded,\n\n"May, 2024",\n,\n']
)
def test_notes_below_a_table_are_no_rows(table, notes):
    assert cells(table("a,b\n1,x\n2,y\n" + notes)) == [["1", "x"], ["2", "y"]]


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,x\n\n2024-01-02,\n",
        "a,b\n1,x\nSource: the plant,\n",
        "text,label\nA fine old room,x\nGood,y\n\nA text without its label,\n",
        'a,b\n1,x\n2,"Dear all\n\nNote: the end"\n',
    ],
)
def test_last_rows_that_may_be_data_are_kept(table, text):
    assert cells(table(text)) == [row for row in csv.reader(io.StringIO(text)) if row][1:]


def test_stored_dates_read_as_people_write_them():
    days = pd.date_range("2024-01-01", periods=2)
    frame = pd.DataFrame({"day": days, "hour": days + pd.to_timedelta([0, 1], "h")})
    assert Table.open(frame).read().iloc[0].tolist() == ["2024-01-01", "2024-01-01 00:00:00"]


def test_json_by_column_is_refused_with_its_cure(tmp_path):
    pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_json(tmp_path / "t.json")
    with pytest.raises(InputError, match="orient='records'"):
        Table.open(tmp_path / "t.json")
