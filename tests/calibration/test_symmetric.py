"""The products and inverses of wide layers, which are computed in strips."""

import numpy as np
import paddle
import pytest

from sparse_layers.methods.problem import inverse_of
from sparse_layers.methods.symmetric import Strips

WIDTHS = [1, 767, 768, 1153]  # one strip, then two, and three of unequal heights


@pytest.mark.parametrize("columns", WIDTHS)
def test_a_sum_of_strips_is_the_whole_product(columns):
    x = np.random.default_rng(columns).standard_normal((2, 9, columns), "float32")
    strips = Strips(2, columns, "float32")

    for piece in np.split(x, [1, 5], axis=1):
        strips.add(paddle.to_tensor(piece))

    np.testing.assert_allclose(strips.take().numpy(), x.transpose(0, 2, 1) @ x, atol=1e-4)


@pytest.mark.parametrize("columns", WIDTHS)
def test_an_inverse_is_that_of_numpy(columns):
    x = np.random.default_rng(columns).standard_normal((2, 20, columns))
    matrices = x.transpose(0, 2, 1) @ x / columns + np.eye(columns)

    found = inverse_of(paddle.to_tensor(matrices, "float32"))

    np.testing.assert_allclose(found.numpy(), np.linalg.inv(matrices), atol=1e-5)
