"""Exporting with Paddle alone, and running the files in Paddle's predictor."""

from pathlib import Path

import numpy as np
import paddle
from paddle import inference

from sparse_layers._paddle import old_ir

SUFFIX = ".pdmodel" if paddle.__version__.startswith("2.") else ".json"


def exported(model, specs, folder, pdmodel=False):
    model.eval()
    if pdmodel:
        with old_ir.tracing_old_ir():
            paddle.jit.save(model, f"{folder}/inference", specs)
    else:
        paddle.jit.save(model, f"{folder}/inference", specs)
    return Path(folder)


def predictor(folder):
    (weights,) = Path(folder).glob("*.pdiparams")
    (program,) = (p for p in map(weights.with_suffix, (".json", ".pdmodel")) if p.exists())
    config = inference.Config(str(program), str(weights))
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    return inference.create_predictor(config)


def served(folder, feed):
    running = predictor(folder)
    assert sorted(running.get_input_names()) == sorted(feed)
    for name, array in feed.items():
        running.get_input_handle(name).copy_from_cpu(array)
    running.run()
    return [running.get_output_handle(name).copy_to_cpu() for name in running.get_output_names()]


def called(model, inputs):
    return paddle.utils.flatten(model(*map(paddle.to_tensor, inputs)))


def assert_same(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for new, old in zip(actual, expected):
        new, old = np.asarray(new), np.asarray(old)
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        np.testing.assert_allclose(new, old, 0, tolerance * max(np.abs(old).max(initial=0), 1e-3))
