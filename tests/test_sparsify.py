import gc
import signal
import sys
import weakref

import numpy as np
import paddle
import pytest
from helpers import (
    MLP,
    assert_close,
    assert_stored_zeros,
    batch,
    loss_of,
    mask_of,
    mlp_reference,
    momentum,
    nm_reference,
    run_python,
    snapshot,
    train,
    values,
    write_behind_masks,
)
from paddle import nn

import sparse_layers as sl


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = nn.LayerList([MLP() for _ in range(2)])
        self.conv = nn.Conv2D(4, 4, 1)
        self.head = nn.Linear(8, 8)
        self.head_2 = nn.Linear(8, 8)


class Wrapper(nn.Layer):
    def __init__(self, model):
        super().__init__()
        self._layers = model


def patterns(model):
    return {entry.name: entry.pattern for entry in sl.report(model).layers if entry.pattern}


def test_the_model_stays_the_users():
    model = MLP()
    parameters, keys = model.parameters(), set(model.state_dict())

    assert sl.sparsify(model) is model

    assert type(model.body) is nn.Linear
    assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
    assert model.body.weight is parameters[0]
    assert set(model.state_dict()) == keys | {"body.weight_mask", "head.weight_mask"}
    assert model.body.weight_mask.dtype == paddle.bool


def test_pruned_places_hold_positive_zeros():
    layer = sl.sparsify(nn.Linear(16, 16))

    assert not values(layer.weight).view("uint32")[~mask_of(layer)].any()


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("head", ["head"]),
        ("head.weight", ["head"]),
        ("head*", ["head", "head_2"]),
        ("blocks.1", ["blocks.1.body", "blocks.1.head"]),
        ("blocks.*.body", ["blocks.0.body", "blocks.1.body"]),
        ("*y", ["blocks.0.body", "blocks.1.body"]),
        (nn.Conv2D, ["conv"]),
        ([nn.Conv2D, "head_2"], ["conv", "head_2"]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["plain", "wrapped"])
def test_include_and_exclude_take_the_same_selectors(selector, expected, wrap):
    everything = set(patterns(sl.sparsify(Net())))

    assert list(patterns(sl.sparsify(wrap(Net()), include=selector))) == expected
    assert set(patterns(sl.sparsify(wrap(Net()), exclude=selector))) == everything - set(expected)


def test_a_wrappers_prefix_may_be_written_or_left_out():
    assert list(patterns(sl.sparsify(Wrapper(Net()), include="_layers.head"))) == ["head"]


def test_a_container_object_selects_its_contents_and_exclude_wins():
    model = Net()

    sl.sparsify(model, include=model.blocks, exclude=[model.blocks[0], "*.head"], force="*")

    assert list(patterns(model)) == ["blocks.1.body"]


def test_a_layer_answers_to_each_of_its_names():
    model = Net()
    model.output = model.head

    assert list(patterns(sl.sparsify(model, include="output"))) == ["head"]


def test_a_name_with_brackets_matches_itself():
    model = nn.LayerDict({"fc[0]": nn.Linear(4, 4), "other": nn.Linear(4, 4)})

    assert list(patterns(sl.sparsify(model, include="fc[0]"))) == ["fc[0]"]


def test_the_first_matching_key_of_a_mapping_wins():
    model = Net()

    sl.sparsify(model, {"blocks.0": None, "*.body": "1:4", (MLP, model.head): 0.75})

    assert patterns(model) == {
        "blocks.1.body": "1:4",
        "blocks.1.head": "75% unstructured",
        "head": "75% unstructured",
    }
    assert sl.report(model).layers[-1].reason == "no pattern key matches it"


def test_a_second_call_leaves_other_masks_alone():
    model = sl.sparsify(sl.sparsify(MLP()), "1:4", include="head")

    assert patterns(model) == {"body": "2:4", "head": "1:4"}


def test_a_masked_layer_that_cannot_take_the_new_pattern_warns():
    model = sl.sparsify(MLP())

    with pytest.warns(UserWarning, match='"body".*keeps its present mask'):
        sl.sparsify(model, "4:16")

    assert patterns(model) == {"body": "2:4", "head": "4:16"}


def test_global_allocation_leaves_each_layer_a_tenth_of_the_density():
    model = MLP()
    small = values(model.head.weight) * np.float32(1e-6)
    model.head.weight.set_value(small)

    sl.sparsify(model, sl.Unstructured(0.5, allocation="global"))

    assert sl.report(model).sparsity == 0.5
    np.testing.assert_array_equal(
        mask_of(model.head), np.abs(small) >= np.sort(np.abs(small), None)[-4]
    )


@pytest.mark.parametrize("schedule", [None, sl.Gradual(begin=0, end=9, every=1)])
@pytest.mark.parametrize("pattern", [0.995, sl.Block(0.9, (4, 8))])
def test_emptying_a_layer_is_refused(pattern, schedule):
    model = MLP()
    before = snapshot(model)

    with pytest.raises(ValueError, match=r"would prune all of weight of layer .*exclude"):
        sl.sparsify(model, pattern, schedule=schedule)

    assert snapshot(model) == before


@pytest.mark.parametrize("convert", [lambda s: s, values], ids=["tensor", "array"])
def test_a_score_function_sees_the_parameter_and_its_gradient(convert):
    model = MLP()
    loss_of(model).backward()
    expected = nm_reference(values(model.body.weight) * values(model.body.weight.grad))

    sl.sparsify(model, method=lambda w: convert((w * w.grad).abs()))

    np.testing.assert_array_equal(mask_of(model.body), expected)


def test_a_score_function_that_works_in_place_does_not_harm_the_weight():
    layer = nn.Linear(8, 8)
    dense = values(layer.weight)

    sl.sparsify(layer, method=lambda w: w.abs_())

    np.testing.assert_array_equal(values(layer.weight), dense * nm_reference(dense))


def fails_on_the_head(weight):
    if weight.shape == [16, 4]:
        raise KeyboardInterrupt
    return weight


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pattern": "4:2"}, ValueError, '"4:2".*did you mean "2:4"'),
        ({"pattern": "2/4"}, ValueError, '"2/4" is not a pattern'),
        ({"pattern": "4:4"}, ValueError, "0 < n < m"),
        ({"pattern": "0:4"}, ValueError, "0 < n < m"),
        ({"pattern": 90}, ValueError, "for 90% write 0.9"),
        ({"pattern": 1.0}, ValueError, "below 1, got 1.0"),
        ({"pattern": 0.0}, ValueError, "above 0"),
        ({"pattern": float("nan")}, ValueError, "got nan"),
        ({"pattern": True}, TypeError, "must be a number"),
        ({"pattern": (2, 4)}, TypeError, "is not a pattern"),
        ({"pattern": {"head": "4:2"}}, ValueError, '"head".*"4:2"'),
        ({"pattern": {"haed": "2:4"}}, ValueError, 'did you mean "head"'),
        ({"pattern": {}}, ValueError, "prune nothing"),
        ({"pattern": "2:32"}, ValueError, '(?s)prune nothing.*"head".*too short'),
        ({"pattern": 1e-6}, ValueError, "prune nothing"),
        ({"pattern": sl.Block(0.5, (16, 16))}, ValueError, "single block"),
        ({"exclude": "haed"}, ValueError, 'exclude="haed" matches no layer; did you mean "head"'),
        ({"include": ["body", "linear_0.w_0"]}, ValueError, 'include="linear_0.w_0" matches no'),
        ({"force": nn.Conv2D}, ValueError, "force=Conv2D matches no layer"),
        ({"include": nn.Linear(2, 2)}, ValueError, "not part of the model"),
        ({"include": []}, ValueError, "prune nothing"),
        ({"exclude": "*"}, ValueError, "prune nothing"),
        ({"exclude": 3.5}, TypeError, "exclude takes names"),
        ({"method": "best"}, ValueError, 'method must be "magnitude"'),
        ({"method": lambda w: w.sum(axis=0)}, ValueError, r'"body".*shape \[16\], not \[8, 16\]'),
        ({"method": lambda w: w.log()}, ValueError, '"body".*NaN'),
        ({"method": lambda w: None}, ValueError, '"body".*got NoneType'),
        ({"method": fails_on_the_head}, KeyboardInterrupt, None),
        ({"optimizer": "adam"}, TypeError, "must be a Paddle optimizer"),
        ({"optimizer": paddle.optimizer.SGD}, TypeError, "got a class"),
    ],
)
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.filterwarnings("ignore:.*keeps its present mask")
def test_bad_input_names_its_cause_and_changes_nothing(options, error, message, sparse):
    model = sl.sparsify(MLP(), "3:4") if sparse else MLP()
    optimizer = momentum(model)
    before = snapshot(model)

    with pytest.raises(error, match=message):
        sl.sparsify(model, **{"optimizer": optimizer, **options})

    assert snapshot(model) == before
    assert "step" not in vars(optimizer)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_weight_names_its_layer_and_changes_nothing(bad):
    model = MLP()
    weight = values(model.head.weight)
    weight[3, 2] = bad
    model.head.weight.set_value(weight)
    before = snapshot(model)

    with pytest.raises(ValueError, match=r'"head".*NaN or infinity'):
        sl.sparsify(model)
    assert snapshot(model) == before


def test_an_attribute_in_the_way_of_the_mask_is_kept():
    model = MLP()
    model.head.weight_mask = "mine"

    with pytest.raises(ValueError, match=r'"head".*already has an attribute "weight_mask"'):
        sl.sparsify(model)
    assert values(model.body.weight).all()


@pytest.mark.parametrize("function", [sl.sparsify, sl.finalize, sl.report])
def test_a_non_layer_is_refused(function):
    with pytest.raises(TypeError, match=r"must be a paddle\.nn\.Layer, got list"):
        function([nn.Linear(4, 4)])
    with pytest.raises(TypeError, match=r"pass its \.network"):
        function(paddle.Model(MLP()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sl.NM(2.5, 4), "whole number"),
        (lambda: sl.NM(2, 4, transposable="no"), "True or False"),
        (lambda: sl.Unstructured(0.5, allocation="even"), "allocation must be"),
        (lambda: sl.Unstructured("half"), "must be a number"),
        (lambda: sl.Block(0.5, 4), "two positive numbers"),
        (lambda: sl.Block(0.5, (0, 4)), "two positive numbers"),
        (lambda: sl.Block(50, (4, 4)), "write 0.5"),
    ],
)
def test_patterns_refuse_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_ctrl_c_while_masks_are_being_attached_waits_for_the_last_layer():
    class Interrupting(dict):
        def __setitem__(self, key, value):
            signal.raise_signal(signal.SIGINT)
            super().__setitem__(key, value)

    model = MLP()
    vars(model.body)["_forward_pre_hooks"] = Interrupting()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    with pytest.raises(KeyboardInterrupt):
        sl.sparsify(model)

    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert patterns(model) == {"body": "2:4", "head": "2:4"}


def live_tensors():
    gc.collect()
    return sum(isinstance(thing, paddle.Tensor) for thing in gc.get_objects())


@pytest.mark.slow
def test_fifty_changes_of_pattern_leave_nothing_behind():
    model = MLP()
    optimizer = momentum(model)
    cycle = ["2:4", 0.5, sl.Block(0.5, (2, 2)), sl.Unstructured(0.5, allocation="global"), "4:8"]
    seen = set()
    for _ in range(10):
        for pattern in cycle:
            train(sl.sparsify(model, pattern, optimizer=optimizer), optimizer, steps=1)
        # Paddle numbers a tensor's gradient hooks, so the next number counts those added so far.
        probe = model.body.weight.register_hook(lambda gradient: None)
        probe.remove()
        seen.add((live_tensors(), len(model.body._forward_pre_hooks), len(model.state_dict())))

    assert len(seen) == 1
    assert probe._hook_id == 10
    assert_stored_zeros(model)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_fifty_changes_of_pattern_keep_process_memory_flat():
    script = """
import paddle, sparse_layers as sl
layer, pages = paddle.nn.Linear(1024, 1024), []
for turn in range(50):
    sl.sparsify(layer, ["2:4", 0.5][turn % 2])(paddle.ones([1, 1024])).sum().backward()
    pages.append(int(open("/proc/self/statm").read().split()[1]))
print((pages[-1] - pages[5]) * 4096)
"""
    # A fixed threshold makes glibc return freed tensors at once. A leaked mask is 1 MB a turn.
    assert int(run_python("-c", script, env={"MALLOC_MMAP_THRESHOLD_": "65536"})) < 8e6


@pytest.mark.parametrize("pattern", ["2:4", sl.Unstructured(0.5, allocation="global")], ids=str)
def test_a_deleted_model_is_freed(pattern):
    model = MLP()
    optimizer = momentum(model)
    train(sl.sparsify(model, pattern, optimizer=optimizer), optimizer)
    parts = [model, model.body, model.body.weight, model.body.weight_mask, optimizer]
    references = [weakref.ref(part) for part in parts]

    del model, optimizer, parts
    gc.collect()

    assert [reference() for reference in references] == [None] * 5


def test_paddles_classes_are_not_patched():
    classes = [nn.Layer, nn.Linear, paddle.Tensor, paddle.optimizer.Momentum]
    before = [dict(vars(cls)) for cls in classes]
    model, other = MLP(), MLP()

    sl.sparsify(model, optimizer=momentum(model))
    train(other, sl.decorate(momentum(other)))

    assert [dict(vars(cls)) for cls in classes] == before
    assert values(other.body.weight).all()


def test_finalize_leaves_a_plain_model_with_zeros():
    model = MLP()
    _, layers, attributes = snapshot(model)
    parameters, keys = model.parameters(), list(model.state_dict())
    sl.sparsify(model, exclude="head")
    expected, pruned = values(model(batch())), ~mask_of(model.body)
    write_behind_masks(model)

    assert sl.finalize(sl.finalize(model)) is model

    assert snapshot(model)[1:] == (layers, attributes)
    assert list(model.state_dict()) == keys
    assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
    assert not values(model.body.weight)[pruned].any()
    assert_close(model(batch()), expected)


def test_a_finalized_model_trains_dense_and_can_be_sparsified_again():
    model = MLP()
    optimizer = momentum(model)
    train(sl.finalize(sl.sparsify(model, optimizer=optimizer)), optimizer)
    assert values(model.body.weight).all()

    train(sl.sparsify(model), optimizer)

    assert_stored_zeros(model)
    assert_close(model(batch()), mlp_reference(model, batch()))


@pytest.mark.slow
def test_importing_without_paddle_says_how_to_get_it():
    script = """
import sys
sys.modules["paddle"] = None
try:
    import sparse_layers
except ImportError as error:
    print(error)
"""
    assert "pip install paddlepaddle" in run_python("-c", script)
