"""Counting zeros in the files that a toolkit writes, with NumPy."""

import numpy as np
import paddle
import pytest

GRADUAL = {"pattern": "80%", "schedule": {"type": "Gradual", "begin": 0, "end": "75%", "every": 1}}
CHANNELS = {**GRADUAL, "pattern": {"type": "Channels", "sparsity": "50%", "multiple": 2}}
# Every warning of the library fails a test that does not expect it.
STRICT = pytest.mark.filterwarnings("error::sparse_layers.SparsityWarning")


class Stopped(Exception):
    """Interrupts a run."""


def new_process():
    """Generate parameter names from zero again, since an optimizer's state is stored by name."""
    return paddle.utils.unique_name.guard()


def arrays_in(path):
    return {key: np.array(value) for key, value in paddle.load(str(path)).items()}


def exported_arrays(prefix):
    return [own.numpy() for own in paddle.jit.load(str(prefix)).state_dict().values()]


def prunable(arrays):
    """The matrices, and the kernels with at least four inputs and two outputs."""
    found = [a for a in arrays if a.dtype.kind == "f" and a.ndim in (2, 4) and min(a.shape[:2]) > 1]
    return [a for a in found if a.ndim == 2 or a.shape[1] >= 4]


def assert_sparsity(weights, expected):
    assert len(weights) > 5
    np.testing.assert_allclose([np.mean(w == 0) for w in weights], expected, atol=0.01)


def is_two_of_four(weight, axis):
    inputs = np.moveaxis(weight != 0, axis, -1)
    padded = np.pad(inputs, [(0, 0)] * (inputs.ndim - 1) + [(0, -inputs.shape[-1] % 4)])
    return bool(inputs.any()) and padded.reshape(-1, 4).sum(1).max() <= 2


def kernel_values(arrays):
    return sum(array.size for array in arrays if array.ndim == 4)
