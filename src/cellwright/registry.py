"""The one list of built-in cells: a line here makes a layer public, and gives it a name for `--cell`.

Nothing here imports torch, which keeps --help quick.
"""

from typing import Any

# Greff et al.'s (2015), each with the blocks of its weights: input, forget, candidate (g) and output.
LSTM_VARIANTS = {
    "vanilla": "ifgo",
    "nig": "fgo",
    "nfg": "igo",
    "nog": "ifg",
    "niaf": "ifgo",  # no tanh on the candidate
    "noaf": "ifgo",  # no tanh on the cell state
    "cifg": "igo",  # f = 1 - i
    "np": "ifgo",  # PyTorch's, without the peepholes that all the others have
    "fgr": "ifgo",  # the gates also see the previous gates
}

# Each name's class in `layers/named.py`, and that class's arguments.
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {}),
    "rnn": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "irnn": ("IRNN", {}),
    "indrnn": ("IndRNN", {}),
    "sru": ("SRU", {}),
    "mingru": ("MinGRU", {}),
    "slstm": ("SLSTM", {}),
    "gru-reset-before": ("GRU", {"reset_after": False}),
    "lstm-layer-norm": ("LSTM", {"layer_norm": True}),
    **{f"lstm-{variant}": ("LSTM", {"variant": variant}) for variant in LSTM_VARIANTS},
}
LAYER_NAMES = sorted({layer for layer, _ in BUILT_IN.values()})
