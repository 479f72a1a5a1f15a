"""The second half of each scheduled run, from checkpoints: `resumed_run.py FOLDER`."""

import hashlib
import json
import sys
import warnings

import paddle
from helpers import MLP, batch, train

import sparse_layers as sl

CASES = {
    "gradual": (sl.Unstructured(0.7, allocation="global"), sl.Gradual(begin=1, end=9, every=2)),
    "srste": ("2:4", sl.SRSTE(until=9)),
    "srste-ended": (0.5, sl.SRSTE(until=4)),
    "rigl": (sl.Unstructured(0.7, allocation="global"), sl.RigL(until=11, every=3)),
}


def started(name, seed):
    paddle.seed(seed)
    # Paddle's optimizer state goes by generated names.
    with paddle.utils.unique_name.guard():
        model = MLP()
    optimizer = paddle.optimizer.AdamW(0.05, parameters=model.parameters())
    pattern, schedule = CASES[name]
    return sl.sparsify(model, pattern, optimizer=optimizer, schedule=schedule), optimizer


def steps(model, optimizer, seeds):
    with paddle.utils.unique_name.guard():
        for seed in seeds:
            train(model, optimizer, steps=1, x=batch(seed=seed))


def outcome(model):
    parts = (tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(b"".join(parts)).hexdigest()


if __name__ == "__main__":
    warnings.filterwarnings("error", module="sparse_layers|helpers|__main__")
    found = {}
    for name in CASES:
        model, optimizer = started(name, seed=1)
        model.set_state_dict(paddle.load(f"{sys.argv[1]}/{name}.pdparams"))
        optimizer.set_state_dict(paddle.load(f"{sys.argv[1]}/{name}.pdopt"))
        steps(model, optimizer, range(5, 12))
        found[name] = outcome(model)
    print(json.dumps(found))
