import csv
import gzip
import io
import random

import pytest

from cellwright.data.numbers import number
from cellwright.data.table import Row, Table, csv_line
from cellwright.errors import InputError


@pytest.fixture
def table(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode())
        return Table(tmp_path / "t.csv", **options)

    return read


def cells(table):
    """Read both ways, which must agree."""
    lines, columns = table.columns()
    rows = [Row(n, row) for n, *row in zip(lines, *(cells.tolist() for cells in columns), strict=True)]
    assert rows == list(table)
    return [row.cells for row in rows]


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
    ],
)
def test_ways_of_saving_one_table(table, text):
    read = table(text)
    assert (read.names, cells(read)) == (["a", "b"], [["1", "x"], ["2", "y"]])


def test_an_expected_name_finds_the_header_below_notes_as_wide_as_it(table):
    read = table("Station;Kiel\nHeight;12\nday;Rain\n1;0,5\n2;1,5\n", expect=["rain"])
    assert (read.names, len(read.titles), cells(read)) == (["day", "Rain"], 2, [["1", "0,5"], ["2", "1,5"]])


def test_an_expected_name_among_the_values_is_no_header(table):
    read = table("pos\tgood\nneg\ttext\nneg\tbad\npos\tfine\n", header=None, expect=["text"])
    assert not read.has_header and len(cells(read)) == 4


@pytest.mark.parametrize(
    ("text", "names"),
    [("1,good\n0,bad\n", ["1", "2"]), ("p,good\nn,bad\np,ok\n", ["1", "2"]), (",v\n0,5\n1,6\n", ["1", "v"])],
)
def test_telling_whether_there_is_a_header(table, text, names):
    assert table(text, header=None).names == names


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
    assert [row.line for row in table('Title\na,b\n1,"x\n\ny"\n\n2,z\n3,z\n')] == [3, 7, 8]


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
    assert (read.column("oil temp"), read.column("X"), read.find("no", "x"), read.find("no")) == (
        0,
        2,
        1,
        None,
    )
    with pytest.raises(InputError, match="no column 'z', only 'Oil  Temp', 'x'"):
        read.column("z")
    with pytest.raises(InputError, match="2 columns called 'y'"):
        read.column("y")


def test_gzip(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n"))
    assert cells(Table(tmp_path / "t.csv.gz")) == [["1", "2"]]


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
