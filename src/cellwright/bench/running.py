"""Runs suites, and sums them up."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cellwright.backends.cpu.peak import peak_gflops
from cellwright.bench import machine, memory
from cellwright.bench.measuring import Result, measure
from cellwright.bench.results_file import Entries
from cellwright.bench.suites import SUITES, Case, Shape


@dataclass(frozen=True)
class Summary:
    """Our speed-up over one rival, across the cases in which it took part."""

    rival: str
    cases: int
    geometric_mean: float
    worst: float
    worst_case: str
    target: float


@dataclass(frozen=True)
class SuiteReport:
    name: str
    title: str
    results: list[Result]
    summaries: list[Summary]


@dataclass(frozen=True)
class Report:
    machine: dict[str, Any]
    peak_gflops: dict[str, float]
    suites: list[SuiteReport]

    @property
    def results(self) -> list[Result]:
        return [result for suite in self.suites for result in suite.results]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_entries(self, options: Sequence[str]) -> Entries:
        """For a results file. Each suite is named with the options that changed its cases."""
        common = {"machine": self.machine, "peak_gflops": self.peak_gflops}
        return {" ".join([suite.name, *options]): common | asdict(suite) for suite in self.suites}


def run(
    names: Sequence[str],
    *,
    cells: Sequence[str] = (),
    shapes: Sequence[Shape] = (),
    device: str = "cpu",
    seconds: float,
    with_memory: bool = True,
    progress: Callable[[str], None] = lambda line: None,
) -> Report:
    report = Report(machine.describe(device), {}, [])
    cases = {name: SUITES[device][name].cases(cells, shapes, device) for name in names}
    total, done = sum(map(len, cases.values())), 0
    for name in filter(cases.get, names):
        results = []
        for case in cases[name]:
            progress(f"[{(done := done + 1)}/{total}] {name}: {label(case)}")
            results.append(measure(case, seconds))
        suite = SUITES[device][name]
        report.suites.append(SuiteReport(name, suite.title, results, summarise(results, suite.targets)))
        if device == "cpu":
            _compare_with_peaks(report)
    if with_memory and memory.can_measure(device):
        progress("measuring memory")
        _add_memory(report.results)
    return report


def label(case: Case) -> str:
    return f"{case.name} {case.shape}"


def summarise(results: Sequence[Result], targets: dict[str, float]) -> list[Summary]:
    summaries = []
    for rival, target in targets.items():
        if found := [
            (result.speedups[rival], label(result.case)) for result in results if rival in result.speedups
        ]:
            mean = statistics.geometric_mean(speedup for speedup, _ in found)
            summaries.append(Summary(rival, len(found), mean, *min(found), target))
    return summaries


def _compare_with_peaks(report: Report) -> None:
    """Peaks are measured again after each suite: one busy moment would otherwise flatter every share."""
    peaks = report.peak_gflops
    for precision in {result.precision_used for result in report.suites[-1].results if result.precision_used}:
        peaks[precision] = max(peaks.get(precision, 0), peak_gflops(precision))
    for result in report.results:
        if result.gflops and result.precision_used:
            result.share_of_peak = result.gflops / peaks[result.precision_used]


def _add_memory(results: Sequence[Result]) -> None:
    entries = [
        (result, name)
        for result in results
        for name in memory.measured(result.case)
        if name in result.seconds
    ]
    peaks = memory.peak_bytes([(result.case, name) for result, name in entries])
    for (result, name), peak in zip(entries, peaks, strict=True):
        result.peak_bytes[name] = peak
