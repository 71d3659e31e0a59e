"""Writes the docs' speed tables, the README's figures and the plot of the loops from results.json.

python benchmarks/update_docs.py

A page marks a generated block with <!-- results:NAME --> and <!-- /results -->. NAME is a key of BLOCKS.
"""

import hashlib
import re
import textwrap
from pathlib import Path

from cellwright import plots
from cellwright.bench import results_file
from cellwright.bench.suites import FASTEST_PEER, LOOP, OURS, SUITES, TORCH_NN, Case, Shape
from cellwright.bench.table import figure

ROOT = Path(__file__).resolve().parents[1]
RESULTS, PLOT = ROOT / "benchmarks/results.json", ROOT / "docs/images/loops.png"
BLOCK = re.compile(r"(<!-- results:([\w-]+) -->\n).*?(<!-- /results -->)", re.DOTALL)
TIMES = "\N{MULTIPLICATION SIGN}"


def case_of(result):
    case = result["case"]
    return Case(**case | {"shape": Shape(*case["shape"])})


def seconds(result, library):
    """Of the library's fastest variant, such as "jax unrolled" for "jax"."""
    times = [time["median"] for name, time in result["seconds"].items() if name.split()[0] == library]
    return min(times, default=None)


def is_crowded(entry):
    """Whether a busy machine may have changed a speed-up."""
    return any(
        result["seconds"].get(name, {}).get("crowded")
        for result in entry["results"]
        for name in (OURS, result.get("fastest_peer"))
    )


def ratio(value):
    return f"{value:.{0 if value >= 10 else 1 if value >= 2 else 2}f}{TIMES}"


def mean(entry, rival=FASTEST_PEER):
    return ratio(next(each["geometric_mean"] for each in entry["summaries"] if each["rival"] == rival))


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def paragraph(text):
    return textwrap.fill(text, 110, break_on_hyphens=False)


def suites(entries):
    """In the order of `cellwright bench`. An entry's name is a suite and its options."""
    order = list(SUITES["cpu"] | SUITES["cuda"])
    names = [name for name in entries if name.split()[0] in order]
    return {
        name: entries[name] for name in sorted(names, key=lambda name: (order.index(name.split()[0]), name))
    }


def hardware(entry):
    machine = entry["machine"]
    return (
        machine["gpu"]
        or f"{machine['processor']}, {machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    )


def headline(entries):
    loops, quoted = entries["loops"], [entries[name] for name in ("loops", "train", "inference")]
    return paragraph(
        f"These {len(loops['results'])} kinds of loop train **{mean(loops, LOOP)}** as fast as in a PyTorch "
        f"loop, and **{mean(loops)}** as fast as the faster of that and JAX. RNN, GRU and LSTM train "
        f"**{mean(entries['train'])}** as fast as the fastest of torch.nn, a loop and JAX, and infer "
        f"**{mean(entries['inference'])}** as fast as the fastest of those, onnxruntime and OpenVINO. "
        f"All are geometric means on {hardware(loops)}"
        f"{', while the machine was busy' if any(map(is_crowded, quoted)) else ''}; "
        "[Performance](docs/performance.md) has the cases, losses included."
    )


def machines(entries):
    groups = {}
    for name, entry in entries.items():
        versions = ", ".join(" ".join(pair) for pair in entry["machine"]["versions"].items())
        groups.setdefault(f"on {hardware(entry)}, with {versions}.", []).append(f"`{name}`")
    texts = [
        f"Measured {text}" if len(groups) == 1 else f"{', '.join(names)}: {text}"
        for text, names in groups.items()
    ]
    peak = entries["train"]["peak_gflops"]["float32"]
    return "\n\n".join(
        map(paragraph, [*texts[:-1], f"{texts[-1]} The peak was {peak:.0f} GFLOP/s in float32."])
    )


def overview(entries):
    rows = []
    for name, entry in suites(entries).items():
        for index, summary in enumerate(entry["summaries"]):
            start = [f"`{name}`{' †' * is_crowded(entry)}", entry["title"]] if index == 0 else ["", ""]
            worst = f"{ratio(summary['worst'])} ({summary['worst_case']})" if summary["cases"] > 1 else ""
            rows.append([*start, summary["rival"], f"**{ratio(summary['geometric_mean'])}**", worst])
    text = table(["Suite", "Work", "Over", "Speed-up", "Worst case"], rows)
    busy = "\n\n† The machine was busy: threads had to wait for cores, so these figures are unreliable."
    return text + busy * any(map(is_crowded, suites(entries).values()))


def cases(entry, libraries, scale, columns):
    """A row for each case: its times, its speed-up, and `columns`, which maps headings to functions."""
    rows = []
    for result in entry["results"]:
        case, times = case_of(result), [seconds(result, library) for library in (OURS, *libraries.values())]
        speedup = result["speedups"].get(FASTEST_PEER)
        rows.append(
            [
                case.name,
                ", ".join([*str(case.shape).split(","), *(f"{name} {size}" for name, size in case.sizes)]),
                *(figure(time * scale) if time else "" for time in times),
                ratio(speedup) if speedup else "failed",
                *(column(result) for column in columns.values()),
            ]
        )
    return table(["Case", "Sizes", OURS, *libraries, "Speed-up", *columns], rows)


def megabytes(result):
    return " / ".join(f"{peak / 1e6:.1f}" for peak in result["peak_bytes"].values())


def share_of_peak(result):
    return f"{result['share_of_peak']:.0%}" if result["share_of_peak"] else ""


def loops(entries):
    libraries = {"PyTorch loop": LOOP, "JAX": "jax"}
    return cases(entries["loops"], libraries, 1e3, {"Peak MB, ours / loop": megabytes})


def train(entries):
    columns = {"Of peak": share_of_peak, "Peak MB, ours / torch.nn": megabytes}
    return cases(entries["train"], {TORCH_NN: TORCH_NN, "JAX": "jax"}, 1e3, columns)


def streaming(entries):
    libraries = {TORCH_NN: TORCH_NN, "onnxruntime": "onnxruntime", "OpenVINO": "openvino"}
    return cases(entries["streaming"], libraries, 1e6, {})


def step(entries):
    rows = {}
    for result in entries["step"]["results"]:
        case = case_of(result)
        text = f"{figure(seconds(result, OURS) * 1e6)} ({ratio(result['speedups'][FASTEST_PEER])})"
        rows.setdefault(case.name, {})[f"Width {case.shape.hidden_size}"] = text
    return table(
        ["Layers", *next(iter(rows.values()))], [[name, *row.values()] for name, row in rows.items()]
    )


def first_call(entries):
    caches = "empty cache", "warm cache"
    rows = [
        [f"{case_of(result).name} {case_of(result).shape}"]
        + [f"{result['seconds'][cache]['median']:.1f}" for cache in caches]
        for result in entries["compile"]["results"]
    ]
    return table(["Case", "Compiling", "With kernels on disk"], rows)


def losses(entries):
    rows = []
    for name, entry in suites(entries).items():
        found = [
            (speedup, f"{case_of(result).name} {case_of(result).shape}", result["fastest_peer"])
            for result in entry["results"]
            if (speedup := result["speedups"].get(FASTEST_PEER, 1)) < 1
        ]
        if found:
            worst = "; ".join(f"{case}: {ratio(speedup)} {peer}" for speedup, case, peer in sorted(found)[:4])
            rows.append([f"`{name}`", f"{len(found)} of {len(entry['results'])}", worst])
    if not rows:
        return "No peer was faster in any case."
    return table(["Suite", "Cases in which a peer was faster", "The worst: our speed over that peer's"], rows)


def tasks(entries):
    rows = [
        [each["call"], f"{each['ours']:.2g}"]
        + [ratio(each[peer] / each["ours"]) if peer in each else "" for peer in ("plain", "unpacked")]
        for name in sorted(entries)
        if name.startswith("task ")
        for each in entries[name]["results"]
    ]
    return table(["Call", "Ours, seconds", "Over plain PyTorch", "Over an unpacked BiLSTM"], rows)


def plain_table(name):
    """For an entry whose results map headings to text."""

    def block(entries):
        results = entries[name]["results"]
        return table(list(results[0]), [result.values() for result in results])

    return block


BLOCKS = {
    "headline": headline,
    "machines": machines,
    "overview": overview,
    "loops": loops,
    "train": train,
    "streaming": streaming,
    "step": step,
    "compile": first_call,
    "losses": losses,
    "tasks": tasks,
    "disturbances": plain_table("disturbances"),
    "long-sequences": plain_table("long sequences"),
}


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def filled(text, entries):
    return BLOCK.sub(lambda match: f"{match[1]}{BLOCKS[match[2]](entries)}\n{match[3]}", text)


def plot_digest(entries):
    """Kept inside the picture, so that a test can tell which results it shows."""
    return hashlib.sha256(repr(entries["loops"]).encode()).hexdigest()


def draw(entries):
    results = sorted(entries["loops"]["results"], key=lambda result: -result["speedups"][LOOP])
    picture = plots.figure(8.5, 4.2)
    axes, speeds = picture.subplots(), []
    for library, label, offset, colour in (OURS, OURS, -0.21, "#1f6fb4"), ("jax", "JAX", 0.21, "#e0a458"):
        values = [seconds(result, LOOP) / seconds(result, library) for result in results]
        places = [index + offset for index in range(len(results))]
        bars = axes.bar(places, [value - 1 for value in values], 0.42, 1, color=colour, label=label)
        if library == OURS:
            labels = [f"{value:.{0 if value >= 10 else 1}f}" for value in values]
            axes.bar_label(bars, labels, padding=2, fontsize=8, color=colour)
        speeds += values
    axes.axhline(1, color="0.2", linewidth=1, label="PyTorch loop")
    axes.set_yscale("log")
    ticks = [0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]
    axes.set_yticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.set(ylim=(min(1, *speeds) / 1.4, max(speeds) * 1.6), xlim=(-0.7, len(results) - 0.3), axisbelow=True)
    axes.minorticks_off()
    names = [case_of(result).name for result in results]
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
    axes.grid(axis="y", color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right", ncols=3)
    axes.set_title(
        f"Training speed over a PyTorch loop, log scale: {hardware(entries['loops'])}",
        loc="left",
        fontsize=11,
    )
    picture.savefig(PLOT, dpi=110, metadata={"Comment": plot_digest(entries)})


def main():
    entries = results_file.read(RESULTS)
    for page in pages():
        text = page.read_text("utf-8")
        if (new := filled(text, entries)) != text:
            page.write_text(new, "utf-8")
    draw(entries)


if __name__ == "__main__":
    main()
