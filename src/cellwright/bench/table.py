"""A report as text."""

import io
import math

from rich import box
from rich.console import Console
from rich.table import Table

from cellwright.bench.measuring import Result
from cellwright.bench.memory import measured
from cellwright.bench.running import Report, SuiteReport, label
from cellwright.bench.suites import FASTEST_PEER, OURS, STEPWISE

WIDTH = 130
_UNITS = {"first call": ("seconds", 1.0)} | dict.fromkeys(STEPWISE, ("microseconds", 1e6))


def render(report: Report) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, markup=False, color_system=None)
    console.print(hardware(report))
    console.print(", ".join(f"{name} {version}" for name, version in report.machine["versions"].items()))
    for suite in report.suites:
        _print_suite(console, suite)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def hardware(report: Report) -> str:
    machine = report.machine
    peaks = ", ".join(f"{peak:.0f} in {precision}" for precision, peak in report.peak_gflops.items())
    processor = f"{machine['processor']}, {machine['instructions']}, threads: {machine['threads']}"
    return (machine["gpu"] or processor) + (f"; peak GFLOP/s: {peaks}" if peaks else "")


def _print_suite(console: Console, suite: SuiteReport) -> None:
    work = suite.results[0].case.work
    unit, scale = _UNITS.get(work, ("ms", 1e3))
    names = sorted(
        dict.fromkeys(name for result in suite.results for name in result.seconds), key=OURS.__ne__
    )
    rows = [_row(result, names, scale) for result in suite.results]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for heading in headings:
        table.add_column(heading, justify="left" if heading in headings[:2] else "right")
    for row in rows:
        table.add_row(*(row[heading] or "-" for heading in headings))
    console.print(f"\n{suite.name}: {suite.title} ({unit})\n")
    console.print(table)
    for summary in suite.summaries:
        verdict = "met" if summary.geometric_mean >= summary.target else "missed"
        console.print(
            f"Over {summary.rival}: geometric mean {summary.geometric_mean:.2f}x, "
            f"target {summary.target:.2g}x {verdict}; worst {summary.worst:.2f}x ({summary.worst_case})"
        )
    for note in dict.fromkeys(note for result in suite.results for note in _notes(result)):
        console.print(note)


def _row(result: Result, names: list[str], scale: float) -> dict[str, str]:
    row = {
        "cell": result.case.name,
        "T,B,in,hidden" if result.case.shape.hidden_size else "T,B": str(result.case.shape),
    }
    for name in names:
        timing = result.seconds.get(name)
        heading = "ours" if name == OURS else name.replace("onnxruntime", "onnxrt").replace(" ", "\n", 1)
        row[heading] = figure(timing.median * scale) + "*" * timing.crowded if timing else ""
    speedup = result.speedups.get(FASTEST_PEER)
    row["over\nfastest"] = f"{speedup:.2f}x" if speedup else ""
    row["GFLOP\n/s"] = figure(result.gflops) if result.gflops else ""
    row["of\npeak"] = f"{result.share_of_peak:.0%}" if result.share_of_peak else ""
    for name in measured(result.case):
        heading = "MB\n" + ("ours" if name == OURS else name.removeprefix("torch."))
        row[heading] = f"{result.peak_bytes[name] / 1e6:.1f}" if name in result.peak_bytes else ""
    return row


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:.{min(max(2 - math.floor(math.log10(value)), 0), 3)}f}"


def _notes(result: Result) -> list[str]:
    notes = [f"Left out: {name} ({reason})" for name, reason in result.left_out.items()]
    if result.precision_used not in (None, result.case.precision):
        notes.append(f"This processor ran {result.case.precision} as {result.precision_used}")
    if any(timing.crowded for timing in result.seconds.values()):
        notes.append("* Its threads had to wait for cores: the machine was busy")
    return notes + [f"FAILED: {label(result.case)}: {failure}" for failure in result.failures]
