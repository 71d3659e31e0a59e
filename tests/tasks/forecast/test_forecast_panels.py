"""Many series, known columns and quantiles."""

import numpy as np
import pandas as pd
import pytest

from cellwright.errors import InputError


def unknown_from(frame, date):
    return frame.assign(y=frame.y.mask(frame.date >= date))


def test_each_series_gets_its_own_forecast(fitted):
    noise = np.random.default_rng(0).normal(1, 0.01, 200)
    frame = pd.DataFrame({"store": np.repeat([7, 3], 100), "day": [*range(1, 101)] * 2})
    frame["y"] = np.repeat([1000, 10], 100) * noise
    forecast = fitted(frame, horizon=2).predict(frame)
    assert forecast[["store", "day"]].to_numpy().tolist() == [[7, 101], [7, 102], [3, 101], [3, 102]]
    assert list(forecast.y) == pytest.approx([1000, 1000, 10, 10], rel=0.01)


def test_a_forecast_follows_its_own_series_and_scale_alone(fitted, stirred, stores):
    model = stirred(fitted(stores, quantiles="0.1,0.9"))
    assert model.features.fixed == ["region", "area"] and model.features.seasons == [7]
    stores.loc[[148, 150, 151, 300], ["y", "promo"]] = np.nan  # gaps at the ends of neighbouring series
    together, columns = model.predict(stores), ["y", "q0.1", "q0.9"]
    for store, own in stores.groupby("store"):
        alone = model.predict(own.assign(y=1000 * own.y, store="unseen"))
        assert alone[columns].to_numpy() == pytest.approx(
            1000 * together[columns][together.store == store].to_numpy(), rel=1e-4
        )
    assert not np.allclose(model.predict(stores.assign(region="north")).y, together.y)


@pytest.mark.parametrize("steps", [1, 2, 9, 20])
def test_short_new_series_get_a_forecast(fitted, stores, steps):
    stores["y"] /= 1 + stores.promo / 2
    new = stores[:steps].assign(store="new", y=stores.y * 777)
    forecast = fitted(stores, quantiles="0.1,0.9").predict(new)
    assert len(forecast) == 14 and forecast.y.between(700, 1100).all()
    assert (forecast["q0.1"] < forecast.y).all() and (forecast.y < forecast["q0.9"]).all()


def test_a_column_for_each_series_is_the_same_as_long_form(fitted, stores):
    long = stores[["store", "date", "y"]]
    wide = long.pivot(index="date", columns="store", values="y").reset_index()
    expected = fitted(long, "long").predict(long).rename(columns={"store": "series", "y": "value"})
    pd.testing.assert_frame_equal(fitted(wide, target="*").predict(wide), expected, check_dtype=False)


def test_known_columns_shape_the_rows_to_forecast(fitted, stores, capsys):
    frame, future = unknown_from(stores, "2024-06-21"), stores[stores.date >= "2024-06-21"]
    model = fitted(frame, known="promo")
    forecast = model.predict(frame, keep=["promo", "region"])
    assert list(forecast) == ["promo", "region", "store", "date", "y"]
    pd.testing.assert_frame_equal(forecast.iloc[:, :4], future[list(forecast)[:4]].reset_index(drop=True))
    assert (forecast.y / future.y.to_numpy() - 1).abs().mean() < 0.03

    assert set(model.predict(frame[(frame.store != "s2") | frame.y.notna()]).store) == set(frame.store) - {
        "s2"
    }
    assert "'s2' has no rows with known columns" in capsys.readouterr().err
    assert len(model.predict(unknown_from(stores, "2024-06-01"))) == 6 * 14
    assert "more rows to forecast than the horizon of 14" in capsys.readouterr().err
    with pytest.raises(InputError, match="needs 'promo' for the steps to forecast"):
        model.predict(stores)
    with pytest.raises(InputError, match="row 150: is to be forecast, but its known column 'promo' is empty"):
        model.predict(frame.assign(promo=frame.promo.mask(frame.index == 149)))


@pytest.mark.parametrize("mark", [1, "yes"])
@pytest.mark.parametrize("count", [1, 6])
def test_a_known_column_may_mark_some_steps_and_be_empty_at_others(fitted, stores, mark, count):
    stores = stores[stores.store < f"s{count}"]
    stores = stores.assign(promo=np.where(stores.promo, mark, None))
    frame = unknown_from(stores, "2024-06-17")
    forecast = fitted(frame, known="promo").predict(frame, keep=["promo"])
    assert forecast.promo.notna().any()
    assert (forecast.y / stores.y[frame.y.isna()].to_numpy() - 1).abs().mean() < 0.04


def test_known_values_that_are_empty_or_new_do_not_pass_in_silence(fitted, stores, capsys):
    stores = stores.assign(promo=np.where(stores.promo, "yes", "no"), price=stores.index % 5).drop(index=20)
    frame = unknown_from(stores, "2024-06-21")
    model = fitted(frame, known=["promo", "price"])
    for name in "promo", "price":  # a missing row in training does not excuse an empty cell
        with pytest.raises(InputError, match=f"its known column '{name}' is empty"):
            model.predict(frame.assign(**{name: frame[name].mask(frame.y.isna())}))
    model.predict(frame.assign(promo=frame.promo.mask(frame.y.isna(), "maybe")))
    assert "not learnt the effect of 'maybe' in column 'promo'" in capsys.readouterr().err


@pytest.mark.parametrize("known", [None, "promo"])
def test_the_rows_to_forecast_may_come_in_a_file_of_their_own(fitted, stirred, stores, known, capsys):
    stores["row"] = [f"r{n}" for n in stores.index]
    is_late = stores.date >= "2024-06-17"
    past, future = stores[~is_late], stores[is_late & (stores.store > "s1")].drop(columns="y")[::-1]
    model = stirred(fitted(past, known=known, horizon=14))
    expected = model.predict(unknown_from(stores, "2024-06-17").query("store > 's1'"), keep=["row"])
    pd.testing.assert_frame_equal(model.predict(future, history=past, keep=["row"]), expected)
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="'y' is empty; give its series' earlier rows"):
        model.predict(future.assign(store="new" + future.store), history=past)


def test_a_later_wide_table_may_have_other_series(fitted, stores, capsys):
    wide = stores.pivot(index="date", columns="store", values="y").reset_index()
    model = fitted(wide.assign(other=0.5), target="s*", ignore="s5")
    later = wide.rename(columns={"s1": "s9"}).assign(sky="blue", step=range(len(wide)), other=0.5)
    forecast, before = (model.predict(each).set_index("series") for each in (later, later.assign(s1=wide.s1)))
    assert list(forecast.index.unique()) == ["s0", "s2", "s3", "s4", "s9"]
    assert "'s1' has no value" in capsys.readouterr().err
    assert list(forecast.value["s9"]) == pytest.approx(list(before.value["s1"]))
    assert model.evaluate(later[-14:], history=later[:-14])["series"] == 5
    with pytest.raises(InputError, match="no column 's0'"):
        model.predict(later[["date", "other"]])


def test_rows_that_wait_to_be_forecast_change_no_score(fitted, stores):
    frame = unknown_from(stores, "2024-06-17")
    model = fitted(frame)
    assert model.evaluate(frame) == model.evaluate(frame.dropna())


def test_only_known_columns_are_read_in_the_future(fitted, stirred, stores):
    frame = unknown_from(stores, "2024-06-21").assign(
        visits=np.random.default_rng(0).normal(size=len(stores))
    )
    model = stirred(fitted(frame, known="promo"))
    changed = {
        name: model.predict(frame.assign(**{name: frame[name].mask(frame.y.isna(), 1)})).y
        for name in ("visits", "promo")
    }
    assert changed["visits"].equals(model.predict(frame).y) and not changed["promo"].equals(changed["visits"])


def test_without_known_columns_the_empty_rows_are_forecast_too(fitted, stores):
    frame = unknown_from(stores[:150], "2024-06-11")
    model = fitted(frame)
    assert list(model.predict(frame).index) == list(frame.date[-20:])
    kept = model.predict(frame[:-15], keep=["region", "promo"])
    assert (kept.region == "north").all() and list(kept.promo.isna()) == [False] * 5 + [True] * 15


@pytest.mark.parametrize("kind", ["walks", pytest.param("skewed", marks=pytest.mark.slow)])
def test_quantiles_are_in_order_and_hold_their_shares(fitted, kind):
    random, levels = np.random.default_rng(0), [0.05, 0.25, 0.5, 0.75, 0.95]
    values = (
        random.normal(size=(400, 66)).cumsum(1) if kind == "walks" else random.exponential(size=(400, 66))
    )
    frame = (
        pd.DataFrame(values * random.lognormal(0, 2, (400, 1)))
        .stack()
        .rename_axis(["id", "t"])
        .rename("y")
        .reset_index()
    )
    model = fitted(frame[frame.t < 60], horizon=6, quantiles=levels, batch_size=512)
    both = model.predict(frame[frame.t < 60]).merge(frame, on=["id", "t"], suffixes=["", "_true"])
    quantiles = both[[f"q{level}" for level in levels]].to_numpy()
    assert (np.diff(quantiles) >= 0).all() and both.y.equals(both["q0.5"])
    assert (both.y_true.to_numpy()[:, None] <= quantiles).mean(0) == pytest.approx(levels, abs=0.04)


def test_quantiles_leave_the_point_forecast_as_it_is(fitted, stores):
    assert fitted(stores, "plain").predict(stores).y.equals(fitted(stores, quantiles="0.3").predict(stores).y)


def test_counts_never_go_negative_and_other_series_may(fitted):
    falling = np.round(200 - 2.02 * np.arange(100) + np.random.default_rng(0).normal(0, 2, 100)).clip(0)
    frame = pd.DataFrame({"counts": falling, "balance": falling - 20})
    forecast = fitted(frame, target="*", quantiles="0.1,0.9").predict(frame).set_index("series")
    assert forecast.loc["counts"].min().min() == 0 and (forecast.loc["balance", "value"] < -20).all()
