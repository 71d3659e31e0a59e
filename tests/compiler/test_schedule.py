"""The planner's choices. That its plans give right results is shown by the random cells."""

import math

import pytest
import torch
from loop_catalogue import LOOPS

from cellwright.compiler.differentiate import inference, training
from cellwright.compiler.replay import schedule_training
from cellwright.compiler.schedule import schedule
from cellwright.scanning.api import make_job
from cellwright.scanning.choice import choose


def step_of(name, *sizes):
    model = LOOPS[name](*sizes)

    def traced(*call, **options):
        return choose(make_job(*call, **options))[0].found.trace.step

    return model(traced, *model.inputs(3, 2))


def passes(step):
    return training(step, [True] * (len(step.input_widths) + len(step.operand_shapes)))


def test_only_products_that_feed_the_state_stay_in_the_loop():
    plan = schedule(inference(step_of("additive-attention", 24, 7, 30)))
    sizes = [
        [plan.sizes(product) for stage in stages for product in stage.products]
        for stages in (plan.before, plan.loop, plan.after)
    ]
    assert sizes == [
        [(24, 72)],
        [(24, 96), (24, 72)],
        [(24, 30)],
    ]  # embedding; query with gates, context; words


def test_an_lstm_step_is_one_product_and_one_sweep():
    cell, state = torch.nn.LSTMCell(8, 32), (torch.zeros(2, 32),) * 2
    for loop in passes(choose(make_job(cell, torch.zeros(3, 2, 8), state))[0].found.trace.step):
        plan = schedule(loop)
        assert sum(len(stage.products) for stage in plan.loop) == 1
        assert sum(len(sweep.nodes()) > 5 for sweep in plan.sweeps()) == 1


@pytest.mark.parametrize(
    ("name", "sizes", "sweeps"),
    [
        ("selective-scan", (256, 16), 1),
        ("rwkv", (4, 64), 1),
        ("matrix-lstm", (4, 64), 1),
        ("delta-net", (4, 64), 2),
    ],
)
def test_a_matrix_state_is_swept_as_seldom_as_can_be_and_never_saved_whole(name, sizes, sweeps):
    step = step_of(name, *sizes)
    size, (ahead, back) = max(step.state_widths), schedule_training(*passes(step))
    for stages, count in (ahead.loop, sweeps), (back.loop, sweeps), (back.replay, 1), (back.before, 0):
        assert sum(math.prod(task.shape) == size for stage in stages for task in stage.tasks) == count
    assert sum(ahead.recurrence.saved_widths) < size / 8
    assert [buffer.width for buffer in ahead.checkpointed] == [size]


def test_a_state_that_needs_a_product_is_not_replayed():
    assert not schedule_training(*passes(step_of("conv-lstm-2d", 8, 16, 16)))[1].replay


def test_attention_saves_nothing_as_large_as_the_memory():
    assert sum(passes(step_of("additive-attention", 64, 50, 30))[0].saved_widths) < 64 * 50 / 2
