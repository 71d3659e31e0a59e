"""Every cell that the tests hold to a plain loop: ours with their options, and the published ones."""

from functools import partial

import torch
from cell_checks import problem
from published_cells import PUBLISHED

from cellwright import cells

# Each takes (input_size, hidden_size).
BUILT_IN = {
    "rnn": cells.RNNCell,
    "rnn-relu-no-bias": partial(cells.RNNCell, nonlinearity="relu", bias=False),
    "irnn": partial(cells.IRNNCell, scale=0.9),
    "indrnn": partial(cells.IndRNNCell, max_steps=20),
    "indrnn-tanh-no-bias": partial(cells.IndRNNCell, nonlinearity="tanh", bias=False),
    "indrnn-no-input-weights": lambda _, units: cells.IndRNNCell(None, units, nonlinearity="identity"),
    **{f"lstm-{variant}": partial(cells.LSTMCell, variant=variant) for variant in cells.LSTM_VARIANTS},
    "lstm-projected-no-bias": partial(cells.LSTMCell, proj_size=3, bias=False),
    "lstm-layer-norm": partial(cells.LSTMCell, layer_norm=True),
    "lstm-everything": partial(cells.LSTMCell, variant="fgr", layer_norm=True, proj_size=3, forget_bias=1.0),
    "gru": cells.GRUCell,
    "gru-reset-before": partial(cells.GRUCell, reset_after=False),
    "gru-reset-before-no-bias": partial(cells.GRUCell, reset_after=False, bias=False),
    "mingru": cells.MinGRUCell,
    "sru-projected": partial(cells.SRUCell, highway_bias=-1.0),
    "sru-no-bias": lambda _, units: cells.SRUCell(units, units, bias=False),
    "slstm": cells.SLSTMCell,
    "slstm-heads": lambda inputs, units: cells.SLSTMCell(inputs, 3 * (units // 3), heads=3),
}
CELLS = BUILT_IN | {kind.__name__: kind for kind in PUBLISHED}


def cell_problem(name, inputs=5, units=19, **options):
    """A seeded call of the named cell. `options` are steps, batch, and those of `cw.scan`."""
    torch.manual_seed(0)
    cell = CELLS[name](inputs, units)
    if name not in BUILT_IN:
        return problem(cell, getattr(cell, "input_widths", inputs), cell.state_widths, **options)

    with torch.no_grad():  # away from zeros, ones and identities, which hide mistakes
        for parameter in cell.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    widths = cell.state_widths if len(cell.state_widths) > 1 else cell.state_widths[0]
    made = problem(cell, cell.input_size or units, widths, **options)
    if isinstance(cell, cells.SLSTMCell):
        made.state[2].detach().abs_().add_(0.5)  # the normaliser is a sum of positive gates
    return made
