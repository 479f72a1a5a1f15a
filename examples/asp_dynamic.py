"""A script written for Paddle's ASP, in eager mode. Only the import of `asp` differs."""

import numpy as np
import paddle
from paddle import nn

from sparse_layers import asp


class Net(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2D(4, 8, 3, padding=1)
        self.first = nn.Linear(8 * 8 * 8, 64)
        self.second = nn.Linear(64, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        features = nn.functional.relu(self.conv(images)).flatten(1)
        return self.head(nn.functional.relu(self.second(self.first(features))))


paddle.seed(0)
model = Net()
optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())

asp.set_excluded_layers(["linear_0"])  # or by its structured name, "first"
optimizer = asp.decorate(optimizer)
asp.prune_model(model, mask_algo="mask_1d", with_mask=True)

# The task: say which channel of a random image is the brightest.
images = np.random.default_rng(0).normal(size=(256, 4, 8, 8)).astype("float32")
images, labels = paddle.to_tensor(images), paddle.to_tensor(images.sum(axis=(2, 3)).argmax(axis=1))
for step in range(41):
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {float(loss):.3f}")

for layer in model.children():
    weight = layer.weight.numpy()
    density, is_sparse = asp.calculate_density(weight), asp.check_sparsity(weight.T)
    print(f"{layer.weight.name}: density {density:.2f}, 2:4 {is_sparse}")
