"""An exported forecaster, run by examples/without_pytorch.py, must predict what its run does."""

import runpy

import numpy as np
import pytest
from onnx_tools import quick_exporter  # noqa: F401
from stored_runs import FOLDER, TESTS

import cellwright as cw

pytest.importorskip("onnxscript")
pytestmark = pytest.mark.slow


@pytest.fixture
def exported(tmp_path):
    def export(model):
        with cw.backend("cpu"):
            cw.export_onnx(model, tmp_path / "model.onnx")
        example = runpy.run_path(TESTS.parent / "examples/without_pytorch.py")
        served = example["Model"](tmp_path / "model.onnx")
        return served, lambda frame: np.array(
            example["forecast"](served, frame.astype(object).fillna("").astype(str).to_dict("records"))
        )

    return export


def with_gaps(frame, *columns):
    random = np.random.default_rng(0)
    return frame.assign(**{name: frame[name].mask(random.random(len(frame)) < 0.2) for name in columns})


def test_known_and_fixed_columns_quantiles_and_short_series(fitted, stirred, stores, exported):
    stores["sky"] = np.random.default_rng(1).choice(["1.0", "Rain", "x"], len(stores))
    stores = with_gaps(stores, "y", "promo", "sky")
    model = stirred(fitted(stores, known=["promo", "sky"], horizon=3, quantiles="0.1,0.5,0.9"))
    forecast = exported(model)[1]
    for _, own in stores.groupby("store"):
        for end in own.index[own.y.notna()][[0, 8, -5]]:
            part = own.loc[: end + 3]
            expected = model.predict(part.assign(y=part.y.mask(part.index > end))).iloc[:, 2:].to_numpy()
            assert forecast(part) == pytest.approx(expected, rel=1e-4)


def test_a_batch_of_series_with_a_large_level(fitted, stirred, sales, exported):
    values = 1e9 + with_gaps(sales, "sales").sales.to_numpy()
    model = stirred(fitted(sales[["sales"]] + 1e9, target="sales", horizon=3))
    parts = [values[:100], values[-100:], np.append([np.nan] * 90, values[:10]), values[:100] * np.nan]
    for part in parts[:3]:
        part[-1] = 1e9 + 150
    *actual, empty = exported(model)[0].run(values=np.stack(parts, 1)[..., None])["forecast"]
    assert np.stack(actual) == pytest.approx(
        np.stack([model.predict(part) for part in parts[:3]]), abs=0.01, rel=0
    )
    assert np.isnan(empty).all()


def test_a_run_of_format_1(sales, exported):
    model, frame = cw.load(FOLDER / "forecast"), sales.set_index("date").asfreq("D").reset_index()
    frame, forecast = with_gaps(frame, "sales", "temperature", "weather"), exported(model)[1]
    for end in 14, *range(100, 108):
        assert forecast(frame[:end]) == pytest.approx(model.predict(frame[:end]).to_numpy(), rel=1e-5)
    with pytest.raises(Exception, match="give at least 14 steps"):
        forecast(frame[:13])
