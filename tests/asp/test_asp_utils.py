"""ASP's helpers for arrays, against NumPy and against Paddle's own."""

import inspect
from itertools import combinations, product

import numpy as np
import paddle
import pytest
from helpers import nm_reference, tiles_of
from hypothesis import given
from hypothesis import strategies as st
from paddle.incubate import asp as original

from sparse_layers import asp

ALGORITHMS_2D = [asp.get_mask_2d_greedy, asp.get_mask_2d_best]
FUNCTIONS = [name for name in asp.__all__ if inspect.isfunction(getattr(asp, name))]


def gaussian(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype("float32")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures_are_paddles(name):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "value", p.default)) for p in parameters]

    assert described(getattr(asp, name)) == described(getattr(original, name))


def test_every_public_name_of_paddles_is_here_and_the_helpers_are_under_utils():
    assert set(original.__all__) <= set(asp.__all__)
    assert all(getattr(asp.utils, name) is getattr(asp, name) for name in asp.utils.__all__)
    for name in ("MaskAlgo", "CheckMethod"):
        ours, theirs = ({m.name: m.value for m in getattr(a, name)} for a in (asp, original))
        assert ours == theirs


@pytest.mark.parametrize("shape", [(10,), (6, 8), (5, 7), (3, 2, 9), (3, 3, 6, 5)])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 4), (3, 8)])
def test_1d_masks_and_checks_are_paddles(shape, n, m):
    weight = gaussian(*shape)

    mask = asp.create_mask(weight, n=n, m=m)

    np.testing.assert_array_equal(mask, original.create_mask(weight, n=n, m=m), strict=True)
    for values, zeros in product((weight, weight * mask), range(1, m)):
        assert asp.check_sparsity(values, n=zeros, m=m) is original.check_sparsity(
            values, n=zeros, m=m
        )


@pytest.mark.parametrize("name", ["get_mask_1d", "get_mask_2d_greedy", "get_mask_2d_best"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64", "uint8"])
def test_masks_have_paddles_dtype(name, dtype):
    matrix = np.random.permutation(35).reshape(5, 7).astype(dtype)

    ours, theirs = (getattr(module, name)(matrix, 2, 4) for module in (asp, original))

    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


@pytest.mark.parametrize("shape", [(32, 48), (3, 3, 8, 12)])
def test_the_best_2d_mask_is_paddles_where_all_weights_are_positive(shape):
    weight = np.abs(gaussian(*shape))

    ours = asp.create_mask(weight, asp.MaskAlgo.MASK_2D_BEST)

    assert (ours == original.create_mask(weight, original.MaskAlgo.MASK_2D_BEST)).all()


def test_the_best_2d_mask_keeps_the_most_magnitude_whatever_the_signs():
    weight = gaussian(256, 256)
    rows = [[i in kept for i in range(4)] for kept in combinations(range(4), 2)]
    masks = np.array([t for t in product(rows, repeat=4) if (np.sum(t, axis=0) == 2).all()])
    optimum = np.einsum("tij,pij->tp", tiles_of(np.abs(weight)), masks).max(axis=1).sum()

    kept = (np.abs(weight) * asp.get_mask_2d_best(weight, 2, 4)).sum()

    assert kept == pytest.approx(optimum, rel=1e-5)
    assert kept / np.abs(weight).sum() == pytest.approx(0.703, abs=0.002)


def test_the_greedy_mask_is_paddles_except_in_the_tiles_that_it_leaves_short():
    weight = gaussian(66, 67)
    ours, theirs = (module.get_mask_2d_greedy(weight, 2, 4) for module in (asp, original))
    our_tiles, their_tiles = tiles_of(ours[:64, :64]), tiles_of(theirs[:64, :64])
    short = their_tiles.sum(axis=(1, 2)) < 8

    assert 10 < short.sum() < 100
    assert (our_tiles[~short] == their_tiles[~short]).all()
    assert (our_tiles.sum(axis=1) == 2).all()
    assert (our_tiles.sum(axis=2) == 2).all()
    assert (ours[64:] == theirs[64:]).all()
    assert (ours[:, 64:] == theirs[:, 64:]).all()


def test_the_2d_check_looks_at_rows_and_at_columns():
    two_dense_rows = np.array([[1] * 4, [1] * 4, [0] * 4, [0] * 4])

    assert not asp.check_mask_2d(two_dense_rows, 2, 4)
    assert not asp.check_mask_2d(two_dense_rows.T, 2, 4)
    assert asp.check_mask_2d(np.kron(np.eye(2), np.ones((2, 2))), 2, 4)


@given(st.data(), st.integers(1, 8), st.sampled_from(ALGORITHMS_2D))
def test_in_2d_n_counts_kept_weights_for_every_n_and_m(data, m, algorithm):
    n = data.draw(st.integers(0, m))
    # Small integers, for ties and zeros.
    weight = np.random.default_rng(data.draw(st.integers(0, 99))).integers(
        -3, 4, (2 * m + 1, 3 * m)
    )

    mask = algorithm(weight, n, m)

    tiles = tiles_of(mask[:-1], m)
    assert (tiles.sum(axis=1) == n).all()
    assert (tiles.sum(axis=2) == n).all()
    assert asp.check_mask_2d(mask, n, m)
    assert n == 0 or not asp.check_mask_2d(mask, n - 1, m)


@given(st.data(), st.integers(1, 10), st.integers(10, 25))
def test_in_1d_n_counts_zeros_for_every_n_and_m(data, m, columns):
    n, weight = data.draw(st.integers(0, m)), gaussian(3, columns)

    mask = asp.get_mask_1d(weight, n, m)

    assert (mask == nm_reference(weight, m - n, m, axis=1)).all()
    assert asp.check_mask_1d(mask, n, m)
    assert asp.check_mask_1d(mask[0], n, m)
    assert n == m or not asp.check_mask_1d(mask, n + 1, m)


@pytest.mark.parametrize("algorithm", [*asp.MaskAlgo, *original.MaskAlgo])
def test_each_algorithm_passes_its_own_check_at_3_of_4(algorithm):
    mask = asp.create_mask(gaussian(3, 3, 8, 8), algorithm, 3, 4)

    assert asp.check_sparsity(mask, asp.CheckMethod.get_checking_method(algorithm), 3, 4)
    assert mask.mean() == (0.25 if algorithm.name == "MASK_1D" else 0.75)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "bool"])
def test_helpers_take_tensors(dtype):
    half = paddle.to_tensor([[0.0, 2.0, -0.0, 1.0]]).astype(dtype)

    assert asp.calculate_density(paddle.ones([10, 10]).astype(dtype)) == 1.0
    assert asp.calculate_density(half) == 0.5
    assert asp.check_sparsity(half)
    assert asp.create_mask(half).tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: asp.get_mask_1d(np.ones(4), 2, 4), ValueError, "must be a matrix"),
        (lambda: asp.get_mask_1d(np.ones((4, 4)), 5, 4), ValueError, "n=5, m=4"),
        (lambda: asp.check_mask_2d(np.ones((4, 4)), 2.5, 4), TypeError, "n must be a whole"),
        (lambda: asp.create_mask(np.ones([2] * 5)), ValueError, "one to four axes"),
        (lambda: asp.create_mask(np.full(4, np.nan)), ValueError, "NaN"),
        (lambda: asp.create_mask(np.ones(4), "mask_1d"), TypeError, "member of MaskAlgo"),
        (lambda: asp.check_sparsity(np.ones(4), asp.MaskAlgo.MASK_1D), TypeError, "CheckMethod"),
        (lambda: asp.calculate_density(np.ones((0, 4))), ValueError, "empty"),
        (lambda: asp.calculate_density(None), TypeError, "got NoneType"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
