"""The word encoder, the highway and the quick dropout, against their equations in plain PyTorch."""

import pytest
import torch
from torch.nn import functional

import cellwright as cw
from cellwright.layers import Dropout

pytestmark = pytest.mark.filterwarnings("error::cellwright.SlowCellWarning")


def plain_encoding(encoder, characters):
    padded = functional.pad(characters, (0, 9))
    embedded = (encoder.embedding(padded) * (padded != 0).unsqueeze(-1)).transpose(1, 2)
    y = torch.cat([convolution(embedded).tanh().amax(-1) for convolution in encoder.filters.convolutions], 1)
    for layer in encoder.highway.layers:
        t = torch.sigmoid(layer.gate(y) - 2)
        y = t * layer.transform(y).relu() + (1 - t) * y
    return y


@pytest.mark.parametrize("highway_layers", [0, 2])
def test_the_encoder_equals_convolutions_over_padded_words(highway_layers):
    torch.manual_seed(0)
    encoder = cw.WordEncoder(20, {1: 3, 2: 7, 5: 9}, 4, highway_layers)
    characters = torch.randint(1, 20, (6, 7)) * (
        torch.arange(7) < torch.tensor([[7], [1], [0], [3], [5], [2]])
    )
    characters[4, :5] = 3  # equal scores at several positions
    results = encoder(characters), plain_encoding(encoder, characters)
    torch.testing.assert_close(*results)
    weights = torch.randn(6, 19)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, list(encoder.parameters()), weights) for y in results)
    )
    torch.testing.assert_close(encoder(characters[3, :3]), results[0][3])
    torch.testing.assert_close(encoder(characters.view(2, 3, 7)), results[0].view(2, 3, 19))


@pytest.mark.slow
def test_an_exported_encoder_takes_any_number_of_words_and_positions():
    encoder, sizes = cw.WordEncoder(20, {1: 3, 2: 5}, 4), dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    program = torch.export.export(encoder, (torch.randint(20, (6, 7)),), dynamic_shapes=(sizes,))
    characters = torch.randint(1, 20, (9, 4))
    torch.testing.assert_close(program.module()(characters), plain_encoding(encoder, characters))


def test_a_highway_refuses_another_width():
    with pytest.raises(ValueError, match="4 wide"):
        cw.Highway(4)(torch.zeros(2, 8))


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x, dropout = torch.ones(20_001, 4), Dropout(rate)
    y = dropout(x)
    torch.testing.assert_close((y == 0).float().mean(0), torch.full((4,), rate), rtol=0, atol=0.012)
    assert all(value == pytest.approx(1 / (1 - rate), rel=1e-4) for value in y[y != 0].unique().tolist())
    assert torch.equal(dropout.eval()(x), x)
