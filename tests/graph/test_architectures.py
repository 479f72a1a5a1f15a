"""Loaded models match their programs, and every other feature works on them."""

import copy

import numpy as np
import operator_cases
import paddle
import pytest
from architectures import CASES, noise, with_real_statistics
from helpers import assert_stored_zeros, momentum, sparse_layers_in, values
from program_helpers import assert_same, called, exported, served

import sparse_layers as sl


@pytest.mark.slow
@pytest.mark.usefixtures("kernels_win")
@pytest.mark.parametrize("name", CASES)
def test_an_architecture_goes_from_its_export_to_a_fast_program(name, tmp_path):
    make, specs, inputs = CASES[name]
    feeds = [{spec.name: array for spec, array in zip(specs, arrays)} for arrays in inputs]
    source = exported(with_real_statistics(make()), specs, tmp_path / "source")

    model = sl.load_program(source)
    for arrays, feed in zip(inputs, feeds):
        assert_same(called(model, arrays), served(source, feed))

    optimizer = momentum(model)
    sl.sparsify(model, sl.Block(0.5, (1, 4)), data=feeds[:1], optimizer=optimizer)
    weights = [layer.weight for layer in sparse_layers_in(model)]
    before = list(map(values, weights))
    trained = called(model, inputs[0])[2 if name == "YOLO" else 0]  # NMS has no gradient
    (1e-3 * trained.square().mean().sqrt()).backward()
    optimizer.step()
    assert any((values(weight) != old).any() for weight, old in zip(weights, before))
    assert_stored_zeros(model)
    expected = called(model, inputs[1])

    sl.save(model, tmp_path / "net.safetensors")
    reopened = sl.load_program(source)
    sl.load(reopened, tmp_path / "net.safetensors")
    sl.export(reopened, tmp_path / "pruned" / "inference")
    assert sl.report(reopened, feeds[0]).ok
    assert_same(served(tmp_path / "pruned", feeds[1]), expected)

    sl.export(sl.accelerate(model, feeds[0]), tmp_path / "fast" / "inference")
    assert_same(served(tmp_path / "fast", feeds[1]), expected, 1e-3)


@pytest.mark.parametrize("name", operator_cases.NAMES)
def test_an_operator_runs_and_exports_again(name, tmp_path):
    original = with_real_statistics(operator_cases.make(name))
    source = exported(original, operator_cases.SPEC, tmp_path / "source")

    model = sl.load_program(source / "inference")
    sl.export(model, tmp_path / "again")
    again = sl.load_program(tmp_path / "again")

    assert list(again.state_dict()) == list(model.state_dict())
    for x in (noise(2, 4, 6, 8), noise(1, 4, 9, 8)):
        assert_same(called(copy.deepcopy(model), [x]), called(original, [x]))
        assert_same(called(again, [x]), called(original, [x]))


def test_gradients_are_those_of_the_original(tmp_path):
    make, specs, inputs = CASES["ViT"]
    original = with_real_statistics(make())
    model = sl.load_program(exported(copy.deepcopy(original), specs, tmp_path))

    gradients = []
    for each in (model, original):
        x = paddle.to_tensor(inputs[0][0], stop_gradient=False)
        each(x).square().sum().backward()
        gradients.append(np.asarray(x.grad))

    assert_same(gradients[:1], gradients[1:])
    assert all(parameter.grad is not None for parameter in model.parameters())
