"""The peers of the `loops` suite compute what the PyTorch loop does, and memory is measured rightly."""

from dataclasses import replace

import pytest
import torch

from cellwright.bench import contenders, loop_problem, measuring, memory
from cellwright.bench.loops import LOOPS
from cellwright.bench.suites import LOOP, LOOP_NAMES, OURS, SUITES, Case, Shape


def small(name):
    return Case(name, Shape(6, 3), "loop")


def test_the_suite_has_every_loop():
    assert set(LOOP_NAMES) == set(LOOPS)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOP_NAMES)
def test_every_variant_in_jax_matches_the_pytorch_loop(name):
    pytest.importorskip("jax")
    problem = loop_problem.LoopProblem(small(name))
    expected = loop_problem.loop(problem).call()
    for variant in contenders.entrants(problem.case).keys() - {OURS, LOOP}:
        peer = contenders.build(variant, problem)
        assert measuring.difference(peer.read(peer.call()), expected) < 1e-4, variant


def test_a_call_has_a_gradient_for_every_float_input_and_weight():
    problem = loop_problem.LoopProblem(small("selective-scan"))
    _, _, *gradients = loop_problem.loop(problem).call()
    sources = [*problem.arguments, *problem.model.parameters()]
    assert [each.shape for each in gradients] == [each.shape for each in sources]
    assert all(each.any() for each in gradients)


def test_a_loop_is_measured_beside_all_its_peers():
    result = measuring.measure(small("forward-algorithm"), seconds=0)
    assert not result.failures
    assert {*result.seconds, *result.left_out} == set(contenders.entrants(result.case))


@pytest.mark.slow
@pytest.mark.skipif(not memory.can_measure("cpu"), reason="needs Linux with glibc")
@pytest.mark.parametrize("name", ["delta-net", "selective-scan"])
def test_peak_memory_agrees_with_the_profiler(name):
    (case,) = SUITES["cpu"]["loops"].cases([name], (), "cpu")
    case = replace(case, shape=case.shape._replace(steps=64))
    call = loop_problem.loop(loop_problem.LoopProblem(case)).call
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    (peak,) = memory.peak_bytes([(case, LOOP)])
    assert peak == pytest.approx(int(torch.tensor(changes).cumsum(0).max()), rel=0.15)
