"""Made-up sensor tables, and quick ways to train on them."""

import numpy as np
import pandas as pd

from cellwright.tasks import model_class
from cellwright.tasks.model import Files
from cellwright.training.options import as_lists

QUICK = {"hidden_size": 8, "window": 8, "batch_size": 4, "max_steps": 3}


def machines(count=12, steps=30, seed=0):
    """Rows at uneven dates, with gaps, a category and a fixed column. `wear` and `state` are targets."""
    random, rows = np.random.default_rng(seed), count * steps
    hours = random.integers(1, 4, (count, steps)).cumsum(1).ravel() * 4
    table = pd.DataFrame(
        {
            "unit": np.repeat([f"u{number}" for number in range(count)], steps),
            "when": pd.Timestamp("2024-03-01") + pd.to_timedelta(hours, "h"),
            "heat": random.normal(300, 5, rows).round(3),
            "size": np.repeat(random.normal(size=count).round(3), steps),
            "mode": random.choice(["idle", "Full", "half"], rows),
        }
    )
    table["wear"] = (table.heat - 300).groupby(table.unit).cumsum().round(3) + 3 * (table["mode"] == "Full")
    table["state"] = np.where(table.heat > 302, "hot", "cool")
    table.loc[random.random(rows) < 0.1, "heat"] = np.nan
    return table


def saved(table, file):
    table.to_csv(file, index=False)
    return file


def task_of(options):
    return model_class("regress" if "target" in options else "classify")


def trained(table, folder, name="run", **options):
    """A regressor if the options name a `target`."""
    return task_of(options).train(saved(table, folder / f"{name}.csv"), folder / name, quiet=True, **options)


def prepared(table, folder, valid=None, **options):
    kind = task_of(options)
    valid = None if valid is None else saved(valid, folder / "valid.csv")
    files = Files(saved(table, folder / "train.csv"), valid, "utf-8")
    return kind.prepare(files, kind.settings_type(**as_lists(options, kind.settings_type)), set(options))
