"""Sparse training on several processes, under DataParallel or fleet's sharding.

On GPUs:

    python -m paddle.distributed.launch --gpus 0,1 examples/distributed.py --sharding

On two CPU processes:

    PADDLE_DISTRI_BACKEND=gloo GLOO_SOCKET_IFNAME=lo python -m paddle.distributed.launch \
        --host 127.0.0.1 --nproc_per_node 2 examples/distributed.py --sharding
"""

import argparse
import hashlib

import paddle
from paddle import distributed, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import recompute

import sparse_layers as sl


class Bottleneck(nn.Layer):
    """A residual block on NHWC images, which recomputes its activations in backward."""

    def __init__(self, channels: int = 16, narrow: int = 8) -> None:
        super().__init__()
        self.body = nn.Sequential(
            self._unit(channels, narrow, 1),
            self._unit(narrow, narrow, 3),
            self._unit(narrow, channels, 1),
        )

    @staticmethod
    def _unit(inputs: int, outputs: int, size: int) -> nn.Layer:
        return nn.Sequential(
            nn.Conv2D(inputs, outputs, size, padding=size // 2, data_format="NHWC"),
            nn.BatchNorm2D(outputs, data_format="NHWC"),
            nn.ReLU(),
        )

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        # A CPU has no random state to preserve, and DataParallel needs the non-reentrant form.
        return x + recompute(self.body, x, preserve_rng_state=False, use_reentrant=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run this with paddle.distributed.launch.")
    parser.add_argument("--sharding", action="store_true", help="shard the optimizer's state")
    sharding = parser.parse_args().sharding
    if sharding:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": distributed.get_world_size()}
        fleet.init(is_collective=True, strategy=strategy)
    else:
        distributed.init_parallel_env()

    # Each rank starts from its own weights and masks; wrapping gives all of them rank 0's.
    paddle.seed(distributed.get_rank())
    model = sl.sparsify(Bottleneck())
    optimizer = sl.decorate(paddle.optimizer.AdamW(0.01, parameters=model.parameters()))
    if sharding:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    else:
        model = paddle.DataParallel(model)

    for _ in range(20):
        images = paddle.randn([4, 8, 8, 16])
        images.stop_gradient = False  # as the output of an earlier layer would be
        loss = nn.functional.mse_loss(model(images), images + 1)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

    weights = b"".join(p.numpy().tobytes() for p in model.parameters() if p.trainable)
    print(sl.report(model))
    print(
        f"loss {float(loss):.3f}, digest of the weights {hashlib.sha256(weights).hexdigest()[:12]}"
    )


if __name__ == "__main__":
    main()
