"""A script written for Paddle's ASP, as a static graph. Only the import of `asp` differs."""

import numpy as np
import paddle
from paddle import static

from sparse_layers import asp

paddle.enable_static()
paddle.seed(0)
main, startup = static.Program(), static.Program()
with static.program_guard(main, startup):
    x, label = static.data("x", [None, 32], "float32"), static.data("label", [None, 1], "int64")
    hidden = static.nn.fc(x, 64, activation="relu", name="need_sparse")
    hidden = static.nn.fc(hidden, 32, activation="relu", name="need_dense")
    logits = static.nn.fc(hidden, 4, name="head")
    loss = paddle.nn.functional.cross_entropy(logits, label)

    asp.set_excluded_layers(["need_dense"], main)
    asp.decorate(paddle.optimizer.Momentum(0.05)).minimize(loss, startup)

executor = static.Executor()
executor.run(startup)
asp.prune_model(main, mask_algo="mask_1d", with_mask=True)

# The task: say which of the first four inputs is the largest.
inputs = np.random.default_rng(0).normal(size=(256, 32)).astype("float32")
feed = {"x": inputs, "label": inputs[:, :4].argmax(axis=1)[:, None].astype("int64")}
for step in range(41):
    (value,) = executor.run(main, feed=feed, fetch_list=[loss])
    if step % 20 == 0:
        print(f"step {step}: loss {float(value):.3f}")

static.save_inference_model("out/asp_static", [x], [logits], executor, program=main)
for name in ("need_sparse.w_0", "need_dense.w_0", "head.w_0"):
    weight = np.array(static.global_scope().find_var(name).get_tensor())
    print(
        f"{name}: density {asp.calculate_density(weight):.2f}, 2:4 {asp.check_sparsity(weight.T)}"
    )
