"""A small run of each kind, as released. Later releases must open them, so they are never made anew.

python tests/stored_runs.py    adds those that are missing
"""

import json
from functools import partial
from pathlib import Path

from cellwright.experiments import adding, dropout, variants
from cellwright.tasks import model_class
from cellwright.training.run import BEST, Run

TESTS = Path(__file__).parent
FOLDER = TESTS / "stored_run"

_SMALL = {"hidden_size": 4, "layers": 1, "batch_size": 5, "learning_rate": 0.03}
KINDS = {
    "lm": (
        "lm",
        FOLDER / "text.txt",
        _SMALL | {"spelling": True, "filters": 1, "softmax": "two-level", "min_count": 1, "unroll": 5},
    ),
    "tag": ("tag", TESTS / "samples/names.tsv", _SMALL | {"embedding_size": 4, "filters": 2}),
    "texts": ("classify", TESTS / "samples/reviews.csv", _SMALL | {"embedding_size": 4}),
    "sequences": ("classify", TESTS / "samples/slopes.ts", _SMALL),
    "forecast": (
        "forecast",
        TESTS / "samples/sales.csv",
        _SMALL | {"target": "sales", "window": 14, "horizon": 3},
    ),
    # Format 2
    "lm-2": ("lm", FOLDER / "text.txt", _SMALL | {"unroll": 5}),
    "tag-2": (
        "tag",
        FOLDER / "sentences.jsonl",
        _SMALL | {"embedding_size": 4, "filters": 2, "tag_names": "O,B-PER,I-PER,B-LOC,I-LOC"},
    ),
    "labels-2": (
        "classify",
        TESTS / "samples/reviews.csv",
        _SMALL | {"embedding_size": 4, "multi_label": True},
    ),
    "sequences-2": ("classify", TESTS / "samples/slopes.ts", _SMALL | {"embedding_size": 4}),
    "states-2": (
        "classify",
        FOLDER / "river.csv",
        _SMALL | {"label": "state", "ignore": "flow", "window": 8},
    ),
    "flow-2": ("regress", FOLDER / "river.csv", _SMALL | {"target": "flow", "ignore": "state", "window": 8}),
    "series-2": ("regress", FOLDER / "stores.csv", _SMALL | {"target": "area", "embedding_size": 4}),
    "forecast-2": (
        "forecast",
        FOLDER / "stores.csv",
        _SMALL | {"target": "sales", "known": "promo", "quantiles": "0.1,0.9", "window": 14, "horizon": 3},
    ),
}
STEPS = 40

_TEXT = Path("stored_run/text.txt")  # from the folder of the tests
# Each takes its folder. `mnist` stores its trials as `adding` does.
EXPERIMENTS = {
    "adding": partial(adding.run, cells="gru", lengths=[4], learning_rates=[0.01], hidden_size=4, steps=10),
    "dropout": partial(dropout.run, _TEXT, hidden_size=4, layers=1, epochs=1),
    "variants": partial(
        variants.run, _TEXT, task="lm", cells=["lstm", "gru"], trials=2, top=1.0, layers=1, epochs=1
    ),
}


def results(model, file):
    scores = {name: score for name, score in model.evaluate(file).items() if not isinstance(score, dict)}
    return {"scores": scores, "predictions": list(model.predict_file(file))[:30]}


if __name__ == "__main__":
    import contextlib

    for kind, (task, file, options) in KINDS.items():
        if not (FOLDER / kind).exists():
            with contextlib.chdir(TESTS):
                model = model_class(task).train(
                    file.relative_to(TESTS), FOLDER / kind, max_steps=STEPS, **options
                )
            if kind == "forecast-2":  # so short a run earns no trust, and its network would go untested
                run = Run(FOLDER / kind)
                model.network.trust.fill_(0.5)
                run.write_checkpoint(
                    BEST, {"weights": model.network.state_dict()}, run.read_checkpoint(BEST)[1]
                )
            (FOLDER / kind / "curve.png").unlink()
            (FOLDER / kind / ".lock").unlink(missing_ok=True)
            (FOLDER / f"{kind}.json").write_text(json.dumps(results(model, file), indent=1) + "\n")
    for name, experiment in EXPERIMENTS.items():
        if not (FOLDER / name).exists():
            with contextlib.chdir(TESTS):
                experiment(FOLDER / name)
            for path in [*(FOLDER / name).rglob("*.png"), *(FOLDER / name).rglob(".lock")]:
                path.unlink()
