"""Prune pretrained DistilBERT's heads and neurons without labels, and write it as ONNX."""

from __future__ import annotations

import argparse
import resource
import sys
import time
from math import prod
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import distilbert
import paddle

import sparse_layers as sl


def encoder_weights(model: paddle.nn.Layer) -> int:
    named = model.named_parameters()
    return sum(prod(own.shape) for name, own in named if "encoder" in name and own.ndim == 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of stsa.binary.train, .dev and .test")
    parser.add_argument("pattern", help='such as "60%% global channels"')
    parser.add_argument("out", help="the ONNX file to write, which sst2.py can time")
    parser.add_argument("--batches", type=int, default=96, help="of 16 sentences, to calibrate on")
    options = parser.parse_args()
    paddle.set_grad_enabled(False)
    data, model = distilbert.unlabelled(options.data), distilbert.pretrained()

    start = time.monotonic()
    sl.sparsify(model, options.pattern, data=data[: options.batches])
    small = sl.shrink(model, distilbert.SPECS)
    sl.export(small, options.out)
    minutes = (time.monotonic() - start) / 60

    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(sl.report(model, distilbert.one_long_input(data)))
    accuracy = distilbert.accuracy(distilbert.eager(small), distilbert.test_set(options.data))
    print(
        f"{encoder_weights(small) / encoder_weights(model):.1%} of the encoder's weights are left; "
        f"{accuracy:.2%} on dev and test; {minutes:.1f} minutes, {memory:.1f} GB"
    )


if __name__ == "__main__":
    main()
