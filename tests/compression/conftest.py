import numpy as np
import pytest

import sparse_layers as sl
from sparse_layers.compression import search, verification
from sparse_layers.deploy.kernels.profile import Profile
from sparse_layers.deploy.serving import Exports


@pytest.fixture
def made_up_times(monkeypatch, kernels_win):
    """A layer's time follows its number of non-zeros, and halves on a kernel."""

    def layer_times(self, weight, patterns):
        shares = [1, *(0.5 * (1 - pattern.sparsity if pattern else 1) for pattern in patterns)]
        return [1e-8 * int(weight.tensor.size) * share for share in shares]

    def model_time(model, example):
        layers = sl.report(model).layers
        shares = (0.5 * (1 - s.sparsity) if s.precision else 1 for s in layers)
        return 1e-8 * sum(np.prod(s.shape) * share for s, share in zip(layers, shares))

    monkeypatch.setattr(Profile, "times", layer_times)
    monkeypatch.setattr(verification, "_eager_seconds", model_time)
    monkeypatch.setattr(Exports, "times", lambda self: [])
    monkeypatch.setattr(search, "_MOST_TRIALS", 3)
