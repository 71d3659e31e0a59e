"""The ONNX file of a sensor table's model must answer as the run does."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx_tools import quick_exporter  # noqa: F401
from series_tools import QUICK, machines, saved, trained

import cellwright as cw

pytest.importorskip("onnxscript")

EXAMPLE = Path(__file__).parents[2] / "examples/without_pytorch.py"


def by_cycle(table):
    return table.assign(cycle=np.tile(np.arange(1, 31), 12)).drop(columns="when")


def once(table):
    return table.assign(wear=table.groupby("unit").wear.transform("last"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "options"),
    [
        (lambda table: table, {"target": "wear"} | QUICK),
        (by_cycle, {"label": "state", "cell": "lstm"} | QUICK),
        (once, {"target": "wear", "max_steps": 2, "hidden_size": 8, "stride": 4}),
    ],
)
def test_from_rows_with_gaps_to_their_answers(tmp_path, change, options):
    model = trained(change(machines()), tmp_path, **options)
    if model.settings.per == "step":
        model.network.shares.fill_(0.25)
    cw.export_onnx(model, tmp_path / "model.onnx")
    example = runpy.run_path(str(EXAMPLE))
    table = change(machines(seed=1))[:23].replace("half", "unheard of")
    table.loc[0, "heat"] = np.nan
    served = example["predict"](
        example["Model"](str(tmp_path / "model.onnx")), saved(table, tmp_path / "new.csv")
    )
    expected = model.predict(table).iloc[:, 0].tolist()
    assert served == (pytest.approx(expected, abs=1e-3) if "target" in options else expected)
