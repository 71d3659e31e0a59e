"""What the benchmark computes and reports. Nothing here depends on how fast anything runs."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from cellwright.bench import contenders, measuring, memory, on_torch, results_file, running, table, timing
from cellwright.bench.problem import Problem
from cellwright.bench.suites import FASTEST_PEER, OTHER_CELLS, OURS, STOCK_CELLS, Case, Shape, random_shapes
from cellwright.cli import main

SHAPE = Shape(9, 4, 3, 5)


@pytest.fixture(autouse=True)
def restored_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        *(Case(cell, SHAPE) for cell in OTHER_CELLS),
        *(
            Case(cell, SHAPE, boundaries=kind)
            for cell, kind in zip(STOCK_CELLS, [None, "lengths", "resets"], strict=True)
        ),
        *(Case(cell, SHAPE, "inference") for cell in STOCK_CELLS),
        Case("lstm", SHAPE, "inference", "int8"),
        Case("lstm", SHAPE._replace(batch=1), "streaming"),
        Case("gru", SHAPE._replace(batch=1), "streaming"),
        *(Case("lstm", SHAPE, work) for work in ("ensemble training", "per-sample", "characters")),
        Case("lstm", SHAPE._replace(batch=1), "step", sizes=(("num_layers", 2),)),
    ],
    ids=lambda case: f"{case.cell}-{case.work}-{case.precision}-{case.boundaries}",
)
def test_every_peer_gives_our_result(case):
    result = measuring.measure(case, seconds=0)
    assert not result.failures
    assert all(reason.startswith("missing") for reason in result.left_out.values())
    assert {OURS, *result.differences, *result.left_out} == set(contenders.entrants(case))


@pytest.mark.parametrize("spoiled", [0, -1], ids=["output", "gradient"])
def test_a_wrong_peer_is_not_counted_and_fails_the_command(spoiled, monkeypatch, capsys):
    def wrong_loop(problem, right_loop=on_torch.loop):
        def read(arrays):
            arrays[spoiled] = arrays[spoiled] * 1.01
            return arrays

        return replace(right_loop(problem), read=read)

    monkeypatch.setattr(on_torch, "loop", wrong_loop)
    with pytest.raises(SystemExit, match="1"):
        main(["bench", "--cell=rnn", f"--shape={SHAPE}", "--seconds=0", "--no-memory", "--json"])
    out, err = capsys.readouterr()
    assert "loop differs from cellwright" in err
    assert "loop" not in json.loads(out)["suites"][0]["results"][0]["seconds"]


def test_nan_and_wrong_shapes_never_agree():
    ones = torch.ones(2, 3)
    for found in [ones * math.nan], [ones[:1]], []:
        assert measuring.difference(found, [ones]) == math.inf


def test_missing_peers_are_named(monkeypatch):
    for package in "jax", "onnxruntime", "openvino":
        monkeypatch.setitem(sys.modules, package, None)
        monkeypatch.delitem(sys.modules, f"cellwright.bench.on_{package}", raising=False)
    text = table.render(
        running.run(["inference"], cells=["rnn"], shapes=[SHAPE], seconds=0, with_memory=False)
    )
    assert "Left out: jax (missing" in text
    assert "Left out: onnxruntime (missing" in text
    assert "Left out: openvino (missing" in text


@pytest.mark.subprocess
def test_openvino_runs_without_its_telemetry(tmp_path):
    pytest.importorskip("onnx")
    if not importlib.util.find_spec("openvino"):  # importing it here would report the import
        pytest.skip("needs openvino")
    program = """
import sys
from cellwright.bench import on_openvino, problem, suites
on_openvino.in_float32(problem.Problem(suites.Case("gru", suites.Shape(2, 1, 3, 4), "inference"))).call()
assert not [name for name in sys.modules if name.startswith("openvino") and "telemetry" in name]
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


def test_flops_count_products_on_real_steps():
    forward = 2 * 4 * 5 * (3 + 5)
    assert Problem(Case("lstm", SHAPE, "inference")).flops() == forward * 9 * 4
    assert Problem(Case("peephole", SHAPE)).flops() == 3 * forward * 9 * 4
    assert Problem(Case("lstm", SHAPE, boundaries="lengths")).flops() == 3 * forward * (9 + 7 + 4 + 2)
    assert Problem(Case("indrnn", SHAPE)).flops() == 3 * 2 * 5 * 3 * 9 * 4


def test_a_baseline_is_never_the_fastest_peer(monkeypatch):
    times = {OURS: [1, 2, 9], "torch.nn": [6], "onnxruntime int8": [1]}
    monkeypatch.setattr(
        measuring,
        "interleave",
        lambda calls, *_: {name: timing.Timing.of(times.get(name, [8])) for name in calls},
    )
    result = measuring.measure(Case("lstm", SHAPE, "inference", "int8"), seconds=0)
    assert (result.fastest_peer, result.speedups[FASTEST_PEER]) == ("torch.nn", 3)
    assert result.seconds[OURS] == timing.Timing(2, 1.5, 5.5, 3)


def test_summary_has_the_geometric_mean_and_the_worst_case():
    speedups = {"gru": {"loop": 8}, "lstm": {"loop": 0.5}, "rnn": {}}
    results = [measuring.Result(Case(cell, SHAPE), speedups=speedups[cell]) for cell in speedups]
    expected = running.Summary("loop", 2, pytest.approx(2), 0.5, "lstm 9,4,3,5", 4)
    assert running.summarise(results, {"loop": 4, "jax": 2}) == [expected]


def test_random_shapes_follow_the_seed():
    shapes = random_shapes(20, seed=1)
    assert shapes == random_shapes(20, seed=1) != random_shapes(20, seed=2)
    assert any(shape.hidden_size % 8 for shape in shapes)


@pytest.mark.skipif(not memory.can_measure("cpu"), reason="needs Linux with glibc")
def test_memory_covers_at_least_the_output():
    case = Case("rnn", Shape(50, 10_000, 3, 5), "inference")
    output = 4 * 50 * 10_000 * 5
    for peak in memory.peak_bytes([(case, name) for name in memory.measured(case)]):
        assert 0.9 * output < peak < 10 * output


def test_command_gives_json_a_table_and_a_plot(tmp_path, capsys):
    options = ["--cell=gru", f"--shape={SHAPE}", "--seconds=0", "--no-memory", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "lengths", "inference", *options, f"--plot={tmp_path / 'plot.png'}"])
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert report["machine"]["versions"]["torch"]
    assert [suite["name"] for suite in report["suites"]] == ["lengths", "inference"]
    for suite in report["suites"]:
        (result,), (summary,) = suite["results"], suite["summaries"]
        assert result["case"]["shape"] == list(SHAPE)
        assert result["share_of_peak"] == result["gflops"] / report["peak_gflops"]["float32"]
        assert summary["geometric_mean"] == pytest.approx(result["speedups"][result["fastest_peer"]])
    assert "geometric mean" in err
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_saving_replaces_the_suites_that_ran_and_keeps_the_rest(tmp_path, capsys):
    file, name = tmp_path / "results.json", f"step --cell rnn --shape {SHAPE}"
    old = {"machine": {"processor": "another"}, "results": [{"seconds": 0.25}]}
    results_file.update(file, {"train": old, name: old})
    with pytest.raises(SystemExit, match="0"):
        main(["bench", *name.split(), "--seconds=0", "--no-memory", "--json", f"--save={file}"])
    report, entries = json.loads(capsys.readouterr().out), json.loads(file.read_text())
    assert list(entries) == ["train", name]
    assert entries["train"] == old
    assert entries[name]["machine"] == report["machine"]
    for saved, printed in zip(entries[name]["results"], report["suites"][0]["results"], strict=True):
        assert saved["speedups"] == pytest.approx(printed["speedups"], rel=1e-4)


@pytest.mark.parametrize("content", ["notes", "[]", '{"learning_rate": 1}'])
def test_saving_never_overwrites_another_kind_of_file(content, tmp_path, capsys):
    (file := tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match="1"):
        main(["bench", f"--save={file}"])
    assert "no file of benchmark results" in capsys.readouterr().err
    assert file.read_text() == content


@pytest.mark.parametrize(
    "argument",
    ["fast", "--cell=lstn", "--shape=1,2,3", "--shape=0,1,1,1", "--plot=a.txt", "--save=nowhere/a"],
)
def test_bad_arguments_get_one_line(argument, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["bench", argument])
    (line,) = capsys.readouterr().err.splitlines()
    assert argument.split("=")[-1] in line
