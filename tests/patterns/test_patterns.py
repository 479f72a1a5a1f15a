from itertools import count, product

import numpy as np
import paddle
import pytest
from helpers import linear_with, mask_of, nm_reference, tiles_of, values
from hypothesis import assume, given
from hypothesis import strategies as st
from paddle import nn
from scipy.optimize import linprog

import sparse_layers as sl

pytestmark = pytest.mark.filterwarnings("ignore:.*prunes all of")


@st.composite
def matrices(draw, outputs=(1, 12), inputs=(1, 40), multiple=1):
    """`[out, in]` matrices: smooth, full of ties, mostly zero, constant, or of a huge range."""
    shape = draw(st.integers(*outputs)) * multiple, draw(st.integers(*inputs)) * multiple
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    normal = rng.normal(size=shape)
    kinds = [
        normal,
        np.round(normal * 2),
        normal * (rng.random(shape) < 0.2),
        np.full(shape, draw(st.sampled_from([0.0, -1.0]))),
        normal * 10.0 ** rng.integers(-20, 20, shape),
    ]
    return kinds[draw(st.integers(0, 4))].astype("float32")


def mask_for(matrix, pattern, **options):
    return mask_of(sl.sparsify(linear_with(matrix), pattern, **options)).T


def best_transposable_sum(tile, n):
    """The optimum of the linear program, whose corners are whole-numbered."""
    m = len(tile)
    lines = np.vstack([np.kron(np.eye(m), np.ones(m)), np.kron(np.ones(m), np.eye(m))])
    return -linprog(-tile.ravel(), A_eq=lines, b_eq=np.full(2 * m, n), bounds=(0, 1)).fun


def test_two_of_four_keeps_the_largest_magnitudes_and_the_first_of_equals():
    mask = mask_for([[1, -5, 3, 2, 4, 4, 4, 4, 0, -1, 2], [0, 0, 0, 0, 9, 1, 1, 8, 3, 2, 1]], "2:4")

    assert mask.astype(int).tolist() == [
        [0, 1, 1, 0, 1, 1, 0, 0, 0, 1, 1],
        [1, 1, 0, 0, 1, 0, 0, 1, 1, 1, 0],
    ]


@given(matrices(inputs=(32, 70)), st.sampled_from([2, 3, 4, 5, 8, 9, 16, 32]), st.data())
def test_any_nm_matches_numpy(matrix, m, data):
    n = data.draw(st.integers(1, m - 1))

    np.testing.assert_array_equal(mask_for(matrix, f"{n}:{m}"), nm_reference(matrix, n, m, axis=1))


@pytest.mark.parametrize("n", [1, 2, 3])
def test_transposable_is_optimal_for_tiles_of_four(n):
    matrix = np.random.normal(size=(16, 24)).astype("float32")

    mask = mask_for(matrix, sl.NM(n, 4, transposable=True))

    for tile, kept in zip(tiles_of(np.abs(matrix), 4), tiles_of(mask, 4)):
        assert tile[kept].sum() == pytest.approx(best_transposable_sum(tile, n), rel=1e-6)


@pytest.mark.parametrize(("n", "m"), [(2, 5), (2, 8), (4, 8), (8, 16)])
def test_transposable_is_within_half_a_percent_of_optimal_for_larger_tiles(n, m):
    matrix = np.random.normal(size=(6 * m, 6 * m)).astype("float32")

    mask = mask_for(matrix, sl.NM(n, m, transposable=True))

    best = sum(best_transposable_sum(tile, n) for tile in tiles_of(np.abs(matrix), m))
    assert np.abs(matrix)[mask].sum() > 0.995 * best


@given(st.sampled_from([2, 3, 4, 6, 8]), st.data())
def test_transposable_keeps_exactly_n_in_each_row_and_column(m, data):
    n = data.draw(st.integers(1, m - 1))
    matrix = data.draw(matrices(outputs=(2, 3), inputs=(1, 3), multiple=m))
    matrix[0, :m] = 1  # A weight that fits already is covered by the tests below.

    tiles = tiles_of(mask_for(matrix, sl.NM(n, m, transposable=True)), m)

    assert (tiles.sum(axis=1) == n).all()
    assert (tiles.sum(axis=2) == n).all()


def test_transposable_solves_layers_larger_than_one_batch_of_tiles():
    matrix = np.random.normal(size=(8, 8)).astype("float32")
    pattern = sl.NM(2, 4, transposable=True)

    mask = mask_for(np.tile(matrix, (50, 50)), pattern)

    np.testing.assert_array_equal(mask, np.tile(mask_for(matrix, pattern), (50, 50)))


@given(matrices(inputs=(8, 21)), st.sampled_from([(2, 4), (3, 8)]))
def test_transposable_edge_tiles_keep_at_most_n(matrix, nm):
    n, m = nm
    mask = mask_for(matrix, sl.NM(n, m, transposable=True))

    tiles = tiles_of(np.pad(mask, [(0, -side % m) for side in mask.shape]), m)
    assert tiles.sum(axis=1).max() <= n
    assert tiles.sum(axis=2).max() == n or not matrix.all()


def test_transposable_keeps_a_fitting_tile_that_cannot_be_filled_up():
    matrix = np.array([[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 0], [0, 0, 0, 1]])

    np.testing.assert_array_equal(mask_for(matrix, sl.NM(2, 4, transposable=True)), matrix)


@given(matrices(inputs=(10, 40)), st.floats(0.1, 0.99))
def test_unstructured_matches_numpy(matrix, sparsity):
    keep = matrix.size - round(matrix.size * sparsity)
    expected = np.zeros(matrix.size, bool)
    expected[np.argsort(-np.abs(matrix).ravel(), kind="stable")[:keep]] = True

    np.testing.assert_array_equal(mask_for(matrix, sparsity).ravel(), expected)


@given(
    st.lists(matrices(inputs=(10, 20)), min_size=1, max_size=4),
    st.floats(0.1, 0.99),
    st.sampled_from(["float32", "float64"]),
)
def test_global_keeps_the_largest_of_all_layers(arrays, sparsity, dtype):
    assume((1 - sparsity) * sum(array.size for array in arrays) > 2 * len(arrays))
    model = nn.LayerList([linear_with(array) for array in arrays])
    model[0].to(dtype=dtype)

    sl.sparsify(model, sl.Unstructured(sparsity, allocation="global"))

    total = sum(array.size for array in arrays)
    keep, masks = total - round(total * sparsity), [mask_of(layer).T for layer in model]
    least = [np.ceil(0.1 * keep * array.size / total) for array in arrays]
    assert sum(mask.sum() for mask in masks) == keep
    for array, mask, floor in zip(arrays, masks, least):
        assert mask.sum() >= min(floor, np.count_nonzero(array))
        # Unless a layer is at its least share, what it keeps outranks all that any layer prunes.
        rivals = zip(arrays, masks) if mask.sum() > floor else [(array, mask)]
        assert np.abs(array[mask]).min() >= max(np.abs(a[~m]).max(initial=0) for a, m in rivals)


@pytest.mark.parametrize("sparsity", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_global_orders_negative_scores(sparsity, dtype):
    model = nn.LayerList([nn.Linear(10, 10), nn.Linear(30, 10)])
    model.to(dtype=dtype)
    signed = np.concatenate([values(layer.weight).ravel() for layer in model])

    sl.sparsify(model, sl.Unstructured(sparsity, allocation="global"), method=lambda w: w)

    kept = np.concatenate([mask_of(layer).ravel() for layer in model])
    np.testing.assert_array_equal(kept, signed >= np.sort(signed)[round(400 * sparsity)])


def test_global_shares_ties_among_layers():
    model = nn.LayerList([linear_with(np.ones((4, 10))), linear_with(np.ones((12, 10)))])

    sl.sparsify(model, sl.Unstructured(0.75, allocation="global"))

    assert [mask_of(layer).sum() for layer in model] == [10, 30]


def test_erk_shares_by_sum_of_dimensions_and_keeps_small_layers_whole():
    model = nn.LayerList([nn.Linear(4, 4), nn.Linear(100, 100), nn.Conv2D(32, 62, 3)])

    sl.sparsify(model, sl.Unstructured(0.9, allocation="erk"))

    # 2,787 of 27,872 stay. The first layer fills up, and the rest is split 200 : 100.
    assert [mask_of(layer).sum() for layer in model] == [16, 1847, 924]
    assert "prunes none" in sl.report(model).layers[0].reason


@given(st.lists(matrices(inputs=(10, 40)), min_size=1, max_size=5), st.floats(0.1, 0.99))
def test_erk_total_is_exact(arrays, sparsity):
    model = nn.LayerList([linear_with(array) for array in arrays])

    sl.sparsify(model, sl.Unstructured(sparsity, allocation="erk"))

    pruned = sum((~mask_of(layer)).sum() for layer in model)
    assert pruned == round(sparsity * sum(array.size for array in arrays))


@given(
    st.integers(1, 4),
    st.integers(1, 5),
    st.integers(9, 14),
    st.integers(11, 20),
    st.floats(0.2, 0.9),
)
def test_blocks_with_the_highest_mean_stay(rows, columns, outputs, inputs, sparsity):
    matrix = np.random.default_rng(0).normal(size=(outputs, inputs)).astype("float32")
    corners = product(range(0, outputs, rows), range(0, inputs, columns))
    blocks = [np.s_[r : r + rows, c : c + columns] for r, c in corners]
    blocks.sort(key=lambda block: np.abs(matrix[block]).mean())
    expected = np.ones(matrix.shape, bool)
    for block in blocks[: round(len(blocks) * sparsity)]:
        expected[block] = False

    np.testing.assert_array_equal(mask_for(matrix, sl.Block(sparsity, (rows, columns))), expected)


def test_block_shape_is_outputs_by_inputs_in_a_convolution():
    mask = mask_of(sl.sparsify(nn.Conv2D(8, 6, 3), sl.Block(0.5, (2, 4))))

    assert mask.mean() == 0.5
    assert set(mask.reshape(3, 2, 2, 4, 9).sum(axis=(1, 3)).ravel()) == {0, 8}


PATTERNS = [
    "2:4",
    "3:16",
    0.7,
    sl.Unstructured(0.7, allocation="global"),
    sl.Unstructured(0.7, allocation="erk"),
    sl.NM(2, 4, transposable=True),
    sl.NM(4, 8, transposable=True),
    sl.Block(0.5, (2, 4)),
]


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
@pytest.mark.parametrize("method", [None, lambda w: -w.abs()], ids=["magnitude", "contrary"])
def test_a_weight_that_fits_keeps_its_non_zeros(pattern, method):
    model = sl.finalize(sl.sparsify(nn.LayerList([nn.Linear(18, 10), nn.Linear(32, 24)]), pattern))
    for layer in model:
        thinned = np.random.choice([0, 1e-25, 1], layer.weight.shape).astype("float32")
        layer.weight.set_value(values(layer.weight) * thinned)
    before = [values(layer.weight) for layer in model]

    sl.sparsify(model, pattern, method=method)

    for layer, weight in zip(model, before):
        np.testing.assert_array_equal(values(layer.weight), weight)
    assert sl.report(model).ok


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_masks_neither_use_nor_move_the_random_seed(pattern):
    tied = np.round(np.random.normal(size=(16, 32)))
    masks = []
    for seed in (1, 2):
        layer = linear_with(tied)
        paddle.seed(seed)
        expected_draw = float(paddle.rand([]))
        paddle.seed(seed)
        masks.append(mask_of(sl.sparsify(layer, pattern)))
        assert float(paddle.rand([])) == expected_draw

    np.testing.assert_array_equal(*masks)


def test_float64_weights_are_ranked_at_full_precision():
    layer = nn.Linear(4, 1)
    layer.to(dtype="float64")
    layer.weight.set_value(1 + np.arange(4.0).reshape(4, 1) * 1e-12)

    assert mask_of(sl.sparsify(layer)).ravel().tolist() == [False, False, True, True]


def test_patterns_are_frozen_values():
    assert {sl.NM(2, 4), sl.NM(2, 4)} == {sl.NM(np.int64(2), 4)}
    assert sl.NM(2, 4) != sl.NM(2, 4, transposable=True)
    assert sl.Block(0.5, [2, 4]) == sl.Block(0.5, (2, 4))
    with pytest.raises(AttributeError):
        sl.Unstructured(0.5).sparsity = 0.9


@pytest.mark.parametrize("pattern", ["2:4", sl.Unstructured(0.5, allocation="global")], ids=str)
def test_a_layer_that_is_ranked_in_several_batches_matches_numpy(pattern):
    matrix = np.random.permutation(1100 * 1000).reshape(1100, 1000)
    expected = nm_reference(matrix, axis=1) if pattern == "2:4" else matrix >= matrix.size / 2

    np.testing.assert_array_equal(mask_for(matrix, pattern), expected)


def test_global_refuses_scores_that_change_between_calls():
    calls = count(1)
    layer, pattern = nn.Linear(8, 8), sl.Unstructured(0.5, allocation="global")

    with pytest.raises(ValueError, match="make it repeatable"):
        sl.sparsify(layer, pattern, method=lambda w: w.abs() + next(calls))
    assert values(layer.weight).all()
