"""From a user's table to series."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from cellwright.data.panel import Panel
from cellwright.data.roles import infer
from cellwright.errors import InputError


@pytest.fixture
def opened(tmp_path):
    def opened(header, rows, task="forecast", **options):
        (tmp_path / "t.csv").write_text("\n".join([header, *rows]) + "\n", "utf-8")
        return infer(tmp_path / "t.csv", "utf-8", task, SimpleNamespace(**{"target": "y"} | options))

    return opened


@pytest.fixture
def read(opened):
    return lambda *arguments, **options: Panel.read(*opened(*arguments, **options))


def future(panel, count):
    return panel.extended(count).labels(len(panel.rows) + np.arange(count))


@pytest.fixture
def timed(read):
    return lambda times, name="when", **options: read(
        f"{name};y", [f"{time};{n}" for n, time in enumerate(times)], **options
    )


@pytest.mark.parametrize(
    ("frequency", "spelling"),
    [
        ("h", "%Y-%m-%dT%H:%M:%S"),
        ("h", "%d.%m.%Y %H:%M"),
        ("h", "%m/%d/%Y %I:%M:%S %p"),
        ("h", "%Y%m%d%H"),
        ("15min", "%Y/%m/%d %H:%M"),
        ("100ms", "%Y-%m-%d %H:%M:%S.%f"),
        ("D", "%d/%m/%Y"),
        ("D", "%m/%d/%y"),
        ("D", "%d-%m-%y"),
        ("D", "%Y%m%d"),
        ("D", "%d-%b-%y"),
        ("D", "%A, %B %d, %Y"),
        ("D", "%Y年%m月%d日"),
        ("B", "%Y-%m-%d"),
        ("W-MON", "%G-W%V"),
        ("28D", "%Y-%m-%d"),
        ("30D", "%Y-%m-%d"),
        ("MS", "%Y-%m"),
        ("MS", "%b-%y"),
        ("MS", "%YM%m"),
        ("MS", "%d/%m/%Y"),
        ("MS", "%m/%d/%Y"),
        ("ME", "%d %B %Y"),
        ("QE", "%Y-%m-%d"),
        ("YS", "%Y-%m-%d"),
        ("YE", "%Y-%m-%d"),
    ],
)
def test_spellings_and_steps_agree_with_pandas(timed, frequency, spelling):
    times = pd.date_range("1998-12-28", periods=75, freq=frequency)
    series = timed(times[:60].delete(7).strftime(spelling))
    assert np.array_equal(series.times.local, times[:60])
    assert list(np.flatnonzero(np.isnan(series.values["y"]))) == [7]
    assert list(future(series, 15)) == list(times[60:])


@pytest.mark.parametrize(
    ("name", "times", "following"),
    [
        ("when", ["2023-Q3", "2023Q4", "Q1 2024"], "2024-04-01"),
        ("when", ["Nov-59", "Dec-59", "Jan-60"], "1960-02-01"),
        ("when", ["2024-01-01 23:00", "2024-01-01 24:00", "2 Jan 2024 1:00"], "2024-01-02 02:00:00"),
        ("Date", [45292, 45292.0416666667, 45292.0833333333], "2024-01-01 03:00:00"),
        ("Year", [1990, 1991, 1993], "1994"),
        ("timestamp", [1700000000, 1700000060, 1700000120], "2023-11-14 22:16:20+00:00"),
        ("time", [5, 3, 4], "4"),  # durations, so rows are counted
    ],
)
def test_other_times(timed, name, times, following):
    assert future(timed(times, name), 1).astype(str)[0] == following


def test_order_of_rows_and_jitter_do_not_matter(timed):
    random = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=50, freq="10min") + pd.to_timedelta(
        random.normal(0, 3, 50), "s"
    )
    for order in np.arange(50)[::-1], random.permutation(50):
        series = timed(times.round("s")[order])
        assert np.array_equal(order[series.values["y"].astype(int)], np.arange(50))
        assert str(series.step) == "10 minutes"


def test_date_and_time_of_day_in_two_columns(read):
    times = pd.date_range("2024-01-12", periods=60, freq="h")
    series = read("Date,Time,y", times.strftime("%d/%m/%Y,%H:%M,1"))
    assert np.array_equal(series.times.local, times) and list(series.values) == ["y"]


@pytest.mark.parametrize(
    ("frequency", "header", "spelling"),
    [
        ("h", "year,month,day,hour", "{0.year},{0.month},{0.day},{0.hour}"),
        ("h", "HR,DY,MO,YEAR", "{0.hour}.0,{0.day}.0,{0.month}.0,{0.year}.0"),
        ("h", "Year,Month,Day,Time", "{0:%Y,%m,%d,%I:%M %p}"),
        ("h", "when,hr", "{0:%d.%m.%Y},{0.hour}"),
        ("30s", "year,month,day,hour,minute,second", "{0:%Y,%m,%d,%H,%M,%S}"),
        ("D", "YYYY,MM,DD", "{0:%Y,%m,%d}"),
        ("D", "Jahr,Monat,Tag", "{0:%Y,%m,%d}"),
        ("D", "Day,Month,Year", "{0.day},{0:%b,%Y}"),
        ("MS", "YEAR,MONTH", "{0.year},{0.month}"),
        ("MS", "Year,Month", "{0:%Y,%B}"),
        ("QS", "year,quarter", "{0.year},{0.quarter}"),
        ("QS", "year,quarter", "{0.year},Q{0.quarter}"),
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
def test_parts_of_times_are_joined(read, frequency, header, spelling, direction):
    times = pd.date_range("2009-12-30 23:50", periods=60, freq=frequency, normalize=frequency != "30s")
    rows = [f"{spelling.format(time)},{n}" for n, time in enumerate(times) if n != 7]
    series = read(f"{header},y", rows[::direction])
    assert np.array_equal(series.times.local, times) and list(series.values) == ["y"]
    assert np.isnan(series.values["y"][7]) and series.values["y"][-1] == 59


def test_hours_from_1_to_24(read):
    series = read("year,month,day,hour,y", [f"2024,2,{28 + n // 24},{1 + n % 24},1" for n in range(48)])
    assert np.array_equal(series.times.local, pd.date_range("2024-02-28 1:00", periods=48, freq="h"))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("2024,2,30,0", "line 32: '2024-02-30 00:00' in columns 'year', 'month', 'day', 'hour' is no date"),
        ("2024,2,,7", "line 32: .* is no date"),
        ("2024,2,2,NA", "line 32: .* is no date"),
        ("2024,2,1,0", "line 32: .* a time repeats"),
    ],
)
def test_a_faulty_part_of_a_time_names_its_line(read, odd, message):
    rows = [*(f"2024,2,{1 + n // 24},{n % 24},1" for n in range(30)), f"{odd},1"]
    with pytest.raises(InputError, match=message):
        read("year,month,day,hour,y", rows)
    for options in {"time": "none"}, {"categorical": ["hour"]}, {"ignore": ["day"]}:
        assert read("year,month,day,hour,y", rows, **options).step.unit == "number"


def test_years_and_months_that_rows_share_are_refused_until_they_are_no_times(read):
    rows = pd.date_range("2023-01-01", periods=80, freq="W").strftime("%Y,%m,1")
    with pytest.raises(InputError, match=r"repeats a time.*--time none"):
        read("year,month,y", rows)
    assert list(read("year,month,y", rows, time="none").values) == ["year", "month", "y"]


@pytest.mark.parametrize(("header", "spelling"), [("year,week,y", "%Y,%W,1"), ("Yr,Mo,Dy,y", "%y,%m,%d,1")])
def test_years_without_whole_dates_must_not_run_backwards(read, header, spelling):
    rows = list(pd.date_range("1999-01-01", periods=120, freq="W").strftime(spelling))
    assert len(read(header, rows).values["y"]) == 120
    for wrong in rows[::-1], rows + rows:
        with pytest.raises(InputError, match="runs backwards"):
            read(header, wrong)


def test_fiscal_years_are_not_sorted_as_calendar_years(read):
    rows = [f"{year},{1 + (month + 3) % 12},1" for year in (2020, 2021, 2022) for month in range(12)]
    with pytest.raises(InputError, match=r"line 11: .*write calendar years"):
        read("year,month,y", rows)


@pytest.mark.parametrize("start", ["2024-03-28", "2024-10-24"])
@pytest.mark.parametrize("frequency", ["h", "D"])
def test_daylight_saving(timed, start, frequency):
    zone = "Europe/Berlin"
    times = pd.date_range(start, periods=300, freq=frequency, tz=zone)
    for texts, options in (times, {}), (times.tz_localize(None), {"time_zone": zone}):
        for direction in 1, -1:
            series = timed(texts[:100][::direction], **options)
            assert np.array_equal(series.values["y"], np.arange(100)[::direction])
            assert np.array_equal(series.times.local, times[:100].tz_localize(None))
            assert list(future(series._replace(zone=zone), 200)) == list(times[100:])


def test_dates_that_read_two_ways_need_an_option(timed):
    times = [f"01/{n:02}/2024" for n in range(1, 13)]
    with pytest.raises(
        InputError, match=r"line 3: '01/02/2024' may be day-first or month-first.*--date-order"
    ):
        timed(times)
    assert str(timed(times, date_order="day-first").step) == "1 month"
    assert str(timed(times, date_order="month-first").step) == "1 day"


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("2024-01-03 00:00", "line 12: .* a time repeats"),
        ("2024-01-10 12:00", "line 12: .* off the step of 1 day"),
        ("2042-01-11 00:00", "line 12: .* fewer than one step"),
        ("2024-02-30 00:00", "line 12: .* is no date"),
        ("Ended", "line 12: 'Ended' .* is no date"),
        ("now", "line 12: 'now' .* is no date"),
        ("", "line 12: '' .* is no date"),
    ],
)
def test_a_faulty_time_names_its_line(timed, odd, message):
    times = [*(f"2024-01-{n:02} 00:00" for n in range(1, 11)), odd]
    with pytest.raises(InputError, match=message):
        timed(times)
    assert len(timed(times, time="none").values["y"]) == 11


@pytest.mark.parametrize(
    ("rows", "options", "values"),
    [
        (["1,5;a", "NA;a", "1.200,25;a"], {}, [1.5, np.nan, 1200.25]),
        (["$1,200.50;a", "-;a", "(3);a"], {}, [1200.5, np.nan, -3]),
        (["12%;a", "7.5 %;a"], {}, [12, 7.5]),
        (["1.200;0,5", "987;1"], {}, [1200, 987]),
        (["1.200;0.5", "987;1"], {}, [1.2, 987]),
        (["1,200;a", "987;a"], {"decimal": "point"}, [1200, 987]),
        (["1,200;a", "987;a"], {"decimal": "comma"}, [1.2, 987]),
    ],
)
def test_numbers(read, rows, options, values):
    assert np.array_equal(read("y;x", rows, **options).values["y"], values, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["987;1", "1,200;2"], "line 3: '1,200' .* may be 1200 or 1.2"),
        (["1.100;1", "1.200;2"], "line 2: '1.100' .* may be 1.1 or 1100"),
        (["1;1", "2;broken", "3;3"], "line 3: 'broken' in column 'x'"),
        (["1;1", "inf;2", "3;3"], "line 3: 'inf' in column 'y'"),
        (["1;1", "2;9.97e36"], "line 3: '9.97e36' in column 'x'"),
        (["1.5;1", "2,5;2", "3.5;3"], "line 3: '2,5' in column 'y'"),
        (["a;1", "b;2"], "line 2: 'a' in column 'y'"),
        ([], "no rows"),
    ],
)
def test_faulty_numbers(read, rows, message):
    with pytest.raises(InputError, match=message):
        read("y;x", rows)


def test_kinds_of_columns(opened):
    rows = [
        f"{n % 5},{['TRUE', 'true', 'False'][n % 3]},{['3', '3.0', '4'][n % 3]},{n * n},{n},7,w{n},,{n / 3}"
        for n in range(9)
    ]
    table, schema = opened("y,open,shop,x,n,same,remark,blank,z", rows, categorical=["Shop"], ignore=["z"])
    values = Panel.read(table, schema).values
    assert list(values) == ["y", "open", "shop", "x"]
    assert list(values["open"][:3]) == ["true", "true", "false"] and list(values["shop"][:3]) == [
        "3",
        "3",
        "4",
    ]
    notes = [schema.column(name).note for name in schema.named("unused")]
    assert notes == ["a row number", "constant", "seldom recurs", "no values", ""]


@pytest.mark.parametrize("order", ["series", "time", "newest", "random"])
@pytest.mark.parametrize(
    ("header", "spelling"),
    [
        ("store,day", "{store},{day}"),
        ("unique_id,ds", "{number},{day}"),
        ("region,when", "{store},{date:%d/%m/%Y}"),
        ("place,period", "{store},Week {day}"),
        ("chain,item,date", "{chain},{item},{date:%Y-%m-%d}"),
    ],
)
def test_series_are_found_in_any_order(read, header, spelling, order):
    pairs = [(number, day) for number in range(4) for day in range(1 + number, 31)]
    keys = {
        "series": None,
        "time": lambda p: p[::-1],
        "newest": lambda p: -p[1],
        "random": lambda p: hash(p) % 97,
    }
    rows = [
        spelling.format(
            store=["NA", "None", "EU", "x"][n],
            number=n,
            chain="ab"[n // 2],
            item=n % 2,
            day=day,
            date=pd.Timestamp(2024, 1, day),
        )
        + f",{['sun', 'rain'][hash((n, day)) % 2]},{1000 * n + day}"
        for n, day in sorted(pairs, key=keys[order])
    ]
    panel = read(f"{header},sky,y", rows)
    assert list(panel.keys) == header.split(",")[:-1] and not panel.is_fixed("sky")
    found = sorted(part.tolist() for part in np.split(panel.values["y"], panel.starts[1:-1]))
    assert found == [list(range(1001 * n + 1, 1000 * n + 31)) for n in range(4)]


@pytest.mark.parametrize(
    ("header", "spelling"),
    [("date,k,y", "2024-01-{day:02},{k}.5,1"), ("branch,y", "b{k},{day}"), ("t,y", "{day},1")],
)
def test_series_that_cannot_be_told_apart_are_asked_for(read, header, spelling):
    with pytest.raises(InputError, match="--series"):
        read(header, [spelling.format(k=k, day=day) for k in range(2) for day in range(1, 21)])


def test_a_column_for_each_series(read):
    rows = [f"{day},2024-01-{day:02},{day},{'' if day < 3 else -day},{day % 2}" for day in range(1, 6)]
    for target in ["*"], ["a", "B"]:
        panel = read(
            ",date,a,b,sale", [row.replace(",5,", ",6,") for row in rows], target=target, known=["sale"]
        )
        assert list(panel.keys["series"]) == ["a", "b"] and list(panel.starts) == [0, 5, 8]
        assert list(panel.values["value"]) == [1, 2, 3, 4, 6, -3, -4, -5]
        assert list(panel.values["sale"]) == [1, 0, 1, 0, 1, 1, 0, 1]


def test_a_later_file_continues_each_series(opened):
    table, schema = opened("id,t,y", [f"{key},{t},{t}" for key in "ab" for t in (1, 2, 3)])
    later = pd.DataFrame({"ID": ["c", "b", "a"], "t": [1, 5, 3], "y": [7, 8, 9]})
    both, is_later = Panel.joined(Panel.read(table, schema), Panel.read(schema.open(later), schema))
    np.testing.assert_equal(both.values["y"], [1, 2, 9, 1, 2, 3, np.nan, 8, 7])
    assert list(both.keys["id"]) == ["a", "b", "c"] and list(both.rows[is_later]) == [2, 1, 0]


@pytest.mark.parametrize("code", ["-999", "-9999.0", "9999", "-200", "-32768"])
def test_codes_for_missing_values(read, code):
    rows = [code if n % 10 == 3 else f"{20 + np.sin(n):.2f}" for n in range(40)]
    with pytest.raises(InputError, match=f"line 5: '{code}'.*--missing {float(code):g}"):
        read("y", rows)
    assert list(np.flatnonzero(np.isnan(read("y", rows, missing=[f"{float(code):g}"]).values["y"]))) == [
        3,
        13,
        23,
        33,
    ]
    assert read("y", rows, missing=["none"]).values["y"][3] == float(code)


@pytest.mark.parametrize(
    "values", [range(90, 100), range(-99, 30), [19, 29, 99] * 5, [0, 0, 0, *range(500, 520)]]
)
def test_true_values_are_no_codes(read, values):
    assert list(read("y", map(str, values), time="none").values["y"]) == list(values)


@pytest.mark.parametrize(("header", "row", "empty"), [("y", "{}", ""), ("y,x", "{0},{0}", ",")])
def test_an_empty_row_without_times_is_asked_about(read, header, row, empty):
    rows = [row.format(5), empty, row.format(3), row.format(8), ""]
    with pytest.raises(InputError, match=r"line 3: is empty.*--missing blank"):
        read(header, rows)
    np.testing.assert_equal(read(header, rows, missing=["blank"]).values["y"], [5, np.nan, 3, 8])
    np.testing.assert_equal(read(header, rows, missing=["none"]).values["y"], [5, 3, 8])
    np.testing.assert_equal(read("y", ["5", '""', "3"]).values["y"], [5, np.nan, 3])


@pytest.mark.parametrize(("first", "years"), [(1940, 30), (1938, 5), (1985, 30), (2020, 20)])
def test_two_digit_years_run_on_from_the_past(timed, first, years):
    times = pd.date_range(str(first), periods=12 * years, freq="MS")
    assert np.array_equal(timed(times.strftime("%d-%b-%y")).times.local, times)


def test_rows_that_count_backwards(read):
    rows = [f"Week {n},{n * n}" for n in range(30, 0, -1)]
    assert read("when,y", rows).values["y"][-1] == 900
    with pytest.raises(InputError, match="'lot' runs backwards"):
        read("lot,y", [row.replace("Week", "Lot") for row in rows])


def test_three_decimals_are_no_evidence_unless_commas_part_the_cells(read):
    assert list(read("y,x", ["63.939,1", "64.120,3"]).values["y"]) == [63.939, 64.12]
    with pytest.raises(InputError, match="--decimal"):
        read("y\tx", ["63.939\t1", "64.120\t3"])


def test_a_row_of_totals_is_no_step(read):
    with pytest.raises(InputError, match="line 5: looks like a row of totals"):
        read("name,y", ["a,1", "b,5", "c,2", "Total,8"])
