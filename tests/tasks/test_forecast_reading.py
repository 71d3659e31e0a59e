"""From a user's table to a series."""

import numpy as np
import pandas as pd
import pytest

from cellwright.data.table_columns import Columns
from cellwright.errors import InputError
from cellwright.tasks.forecast import Settings
from cellwright.tasks.forecast.series import ColumnRoles, Series


@pytest.fixture
def read(tmp_path):
    def read(header, rows, **options):
        (tmp_path / "t.csv").write_text("\n".join([header, *rows]) + "\n", "utf-8")
        columns, settings = Columns.read(tmp_path / "t.csv", "utf-8", ["y"]), Settings(target="y", **options)
        return Series.read(columns, ColumnRoles.find(columns, settings), settings)

    return read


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
    assert np.array_equal(series.timeline.times.local, times[:60])
    assert list(np.flatnonzero(np.isnan(series.target))) == [7]
    assert list(series.timeline.future(15, None)) == list(times[60:])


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
    assert timed(times, name).timeline.future(1, None).astype(str)[0] == following


def test_order_of_rows_and_jitter_do_not_matter(timed):
    random = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=50, freq="10min") + pd.to_timedelta(
        random.normal(0, 3, 50), "s"
    )
    for order in np.arange(50)[::-1], random.permutation(50):
        series = timed(times.round("s")[order])
        assert np.array_equal(order[series.target.astype(int)], np.arange(50))
        assert str(series.timeline.step) == "10 minutes"


def test_date_and_time_of_day_in_two_columns(read):
    times = pd.date_range("2024-01-12", periods=60, freq="h")
    series = read("Date,Time,y", times.strftime("%d/%m/%Y,%H:%M,1"))
    assert np.array_equal(series.timeline.times.local, times) and not series.categorical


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
    assert np.array_equal(series.timeline.times.local, times) and not series.numeric | series.categorical
    assert np.isnan(series.target[7]) and series.target[-1] == 59


def test_hours_from_1_to_24(read):
    series = read("year,month,day,hour,y", [f"2024,2,{28 + n // 24},{1 + n % 24},1" for n in range(48)])
    assert np.array_equal(series.timeline.times.local, pd.date_range("2024-02-28 1:00", periods=48, freq="h"))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("2024,2,30,0", "line 32: '2024-02-30 00:00' in columns 'year', 'month', 'day', 'hour' is no date"),
        ("2024,2,,7", "line 32: .* is no date"),
        ("2024,2,2,NA", "line 32: .* is no date"),
        ("2024,2,1,0", "line 32: .* also the time of line 2"),
    ],
)
def test_a_faulty_part_of_a_time_names_its_line(read, odd, message):
    rows = [*(f"2024,2,{1 + n // 24},{n % 24},1" for n in range(30)), f"{odd},1"]
    with pytest.raises(InputError, match=message):
        read("year,month,day,hour,y", rows)
    for options in {"time": "none"}, {"categorical": ["hour"]}, {"ignore": ["day"]}:
        assert read("year,month,day,hour,y", rows, **options).timeline.step.unit == "number"


def test_years_and_months_that_rows_share_are_refused_until_they_are_no_times(read):
    rows = pd.date_range("2023-01-01", periods=80, freq="W").strftime("%Y,%m,1")
    with pytest.raises(InputError, match=r"also the time of line 2.*--time none"):
        read("year,month,y", rows)
    assert list(read("year,month,y", rows, time="none").numeric) == ["year", "month"]


@pytest.mark.parametrize(("header", "spelling"), [("year,week,y", "%Y,%W,1"), ("Yr,Mo,Dy,y", "%y,%m,%d,1")])
def test_years_without_whole_dates_must_not_run_backwards(read, header, spelling):
    rows = list(pd.date_range("1999-01-01", periods=120, freq="W").strftime(spelling))
    assert len(read(header, rows).target) == 120
    for wrong in rows[::-1], rows + rows:
        with pytest.raises(InputError, match="years run backwards"):
            read(header, wrong)


def test_fiscal_years_are_not_sorted_as_calendar_years(read):
    rows = [f"{year},{1 + (month + 3) % 12},1" for year in (2020, 2021, 2022) for month in range(12)]
    with pytest.raises(InputError, match=r"line 11: .*write calendar years"):
        read("year,month,y", rows)


def test_the_last_steps_take_the_decimal_mark_that_earlier_rows_show(tmp_path):
    (file := tmp_path / "t.tsv").write_text("x\ty\n1\t1.234,5\n" + "2\t1.456\n" * 9)
    columns, settings = Columns.read(file, "utf-8", ["y"]), Settings(target="y")
    assert Series.read(columns, ColumnRoles.find(columns, settings), settings, last=3).target[-1] == 1456


@pytest.mark.parametrize("start", ["2024-03-28", "2024-10-24"])
@pytest.mark.parametrize("frequency", ["h", "D"])
def test_daylight_saving(timed, start, frequency):
    zone = "Europe/Berlin"
    times = pd.date_range(start, periods=300, freq=frequency, tz=zone)
    for texts, options in (times, {}), (times.tz_localize(None), {"time_zone": zone}):
        for direction in 1, -1:
            series = timed(texts[:100][::direction], **options)
            assert np.array_equal(series.target, np.arange(100)[::direction])
            assert np.array_equal(series.timeline.times.local, times[:100].tz_localize(None))
            assert list(series.timeline.future(200, zone)) == list(times[100:])


def test_dates_that_read_two_ways_need_an_option(timed):
    times = [f"01/{n:02}/2024" for n in range(1, 13)]
    with pytest.raises(
        InputError, match=r"line 3: '01/02/2024' may be day-first or month-first.*--date-order"
    ):
        timed(times)
    assert str(timed(times, date_order="day-first").timeline.step) == "1 month"
    assert str(timed(times, date_order="month-first").timeline.step) == "1 day"


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("2024-01-03 00:00", "line 12: .* also the time of line 4"),
        ("2024-01-10 12:00", "line 12: .* off the step of 1 day"),
        ("2042-01-11 00:00", "line 12: .* fewer than one step"),
        ("2024-02-30 00:00", "line 12: .* is no date"),
        ("Total", "line 12: 'Total' .* is no date"),
        ("now", "line 12: 'now' .* is no date"),
        ("", "line 12: '' .* is no date"),
    ],
)
def test_a_faulty_time_names_its_line(timed, odd, message):
    times = [*(f"2024-01-{n:02} 00:00" for n in range(1, 11)), odd]
    with pytest.raises(InputError, match=message):
        timed(times)
    assert len(timed(times, time="none").target) == 11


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
    assert np.array_equal(read("y;x", rows, **options).target, values, equal_nan=True)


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
        ([";1", "NA;2"], "column 'y' is empty"),
        ([], "no rows"),
    ],
)
def test_faulty_numbers(read, rows, message):
    with pytest.raises(InputError, match=message):
        read("y;x", rows)


def test_kinds_of_columns(read):
    rows = ["1,TRUE,3,0.5,9", "2,true,3.0,,9", "3,False,4,1,9"]
    series = read("y,open,shop,x,z", rows, categorical=["Shop"], ignore=["z"])
    assert {name: list(values) for name, values in series.categorical.items()} == {
        "open": ["true", "true", "false"],
        "shop": ["3", "3", "4"],
    }
    assert list(series.numeric) == ["x"]
