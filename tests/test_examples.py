import runpy
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("recurrent_policy", 0.95),
        ("streaming", 0.6),
        ("custom_cell", 0.85),
        pytest.param("attention_decoder", 0.9, marks=pytest.mark.slow),
        ("selective_scan", 0.9),
    ],
)
def test_an_example_learns_its_task(name, least, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= least
