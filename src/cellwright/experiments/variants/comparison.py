"""Each cell's best trials against the baseline's."""

import statistics
import warnings
from typing import Any

from scipy import stats

LEVEL = 0.05

Trial = dict[str, Any]


def ranked(trials: list[Trial]) -> list[Trial]:
    """Those that did not diverge, the best on validation first."""
    finished = (trial for trial in trials if not trial["diverged"])
    return sorted(finished, key=lambda trial: (trial["objective"], trial["valid_loss"]))


def compare(by_cell: dict[str, list[Trial]], top: float) -> list[dict[str, Any]]:
    """A summary of each cell. The first is the baseline, and trial i of each has the same hyperparameters."""
    summaries = [_summary(cell, trials, top) for cell, trials in by_cell.items()]
    baseline, *others = summaries
    for other in others:
        pairs = zip(by_cell[other["cell"]], by_cell[baseline["cell"]], strict=True)
        other["wins"] = sum(_merit(own) > _merit(theirs) for own, theirs in pairs)
        if test := welch(other["top_scores"], baseline["top_scores"], len(others)):
            gain = test["difference"] * _direction(other["best"])
            verdict = "better" if gain > 0 else "worse"
            other["welch"] = test | {"verdict": verdict if test["corrected_p"] < LEVEL else "not significant"}
    return summaries


def welch(scores: list[float], baseline: list[float], tests: int) -> dict[str, Any] | None:
    """Two-sided, with Bonferroni's correction. None where there is no spread to judge a difference by."""
    if min(len(scores), len(baseline)) < 2 or max(len(set(scores)), len(set(baseline))) < 2:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # SciPy's remark on a sample of equal scores
        test = stats.ttest_ind(scores, baseline, equal_var=False)
    return {
        "difference": statistics.fmean(scores) - statistics.fmean(baseline),
        "t": float(test.statistic),
        "degrees_of_freedom": float(test.df),
        "p": float(test.pvalue),
        "corrected_p": min(1.0, float(test.pvalue) * tests),
    }


def _summary(cell: str, trials: list[Trial], top: float) -> dict[str, Any]:
    finished = ranked(trials)
    scores = [trial["score"] for trial in finished[: max(2, round(top * len(trials)))]]
    return {
        "cell": cell,
        "trials": len(trials),
        "diverged": len(trials) - len(finished),
        "best": finished[0] if finished else None,
        "top_scores": scores,
        "top_mean": statistics.fmean(scores) if scores else None,
        "top_deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        "wins": None,
        "welch": None,
    }


def _direction(trial: Trial) -> int:
    return 1 if trial["metric"] in ("f1", "accuracy") else -1


def _merit(trial: Trial) -> float:
    return float("-inf") if trial["diverged"] else trial["score"] * _direction(trial)
