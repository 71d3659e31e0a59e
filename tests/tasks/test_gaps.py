import numpy as np
import pandas as pd
import pytest
import torch

from cellwright.tasks.gaps import bridged, held


def with_gaps(shape):
    random = np.random.default_rng(0)
    values = random.normal(size=shape)
    values[random.random(shape) < 0.5] = np.nan
    values[:, 0] = np.nan
    return values


@pytest.mark.parametrize("shape", [(1, 4), (30, 5), (17, 3, 4)])
def test_gaps_are_filled_as_pandas_fills_them(shape):
    values = with_gaps(shape)
    frame = pd.DataFrame(values.reshape(len(values), -1))
    np.testing.assert_array_equal(held(torch.tensor(values)), frame.ffill().to_numpy().reshape(shape))
    expected = frame.interpolate(limit_direction="both").to_numpy().reshape(shape)
    np.testing.assert_allclose(bridged(torch.tensor(values)), expected, atol=1e-14)
