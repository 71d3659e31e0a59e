"""The two ways in which plain PyTorch runs a bidirectional LSTM over sequences of unequal length."""

from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

# Only packing gives our model. Padding is quicker on a CPU, but its reverse direction reads the padding.
packed = True


def outputs(lstm, x, lengths):
    if not packed:
        return lstm(x)[0]
    return pad_packed_sequence(lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]
