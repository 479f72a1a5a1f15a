"""ASP's API on static programs: PIR on Paddle 3, and the old IR on 2.6."""

import numpy as np
import paddle
import pytest
from helpers import MLP, PADDLE_3, ROOT, needs_paddle_2, needs_paddle_3, nm_reference, run_python
from paddle import nn, static
from paddle.distributed.passes import PassManager, new_pass
from paddle.incubate import asp as original

from sparse_layers import asp

WEIGHTS = ["fc_0.w_0", "fc_1.w_0", "fc_2.w_0"]


class Job:
    """The default programs and scope, and a loss over `x`."""

    def __init__(self, forward=None, shape=(6, 8)):
        self.main, self.startup = static.default_main_program(), static.default_startup_program()
        self.x = static.data("x", shape)
        self.feed = {"x": np.random.default_rng(0).normal(size=shape).astype("float32")}
        self.output = (forward or self.three_layers)(self.x)
        self.loss = (self.output - 1).square().mean()
        self.executor = static.Executor(paddle.CPUPlace())

    def three_layers(self, x):
        self.hidden = [static.nn.fc(x, 16, activation="tanh", name="fc_0")]
        self.hidden.append(static.nn.fc(self.hidden[0], 16, activation="tanh", name="fc_1"))
        return static.nn.fc(self.hidden[1], 4, name="fc_2")

    def start(self, optimizer=None, module=asp):
        module.decorate(optimizer or momentum()).minimize(self.loss, self.startup)
        self.executor.run(self.startup)
        return self

    def train(self, steps=4):
        for _ in range(steps):
            self.executor.run(self.main, feed=self.feed, fetch_list=[self.loss])

    def assert_trains_sparse(self, names=WEIGHTS):
        masks = asp.prune_model(self.main)
        before = {name: stored(name) for name in names}
        self.train()
        for name in names:
            assert masks[name].mean() == 0.5
            assert (stored(name) != before[name]).mean() > 0.3
            assert ((stored(name) != 0) == masks[name]).all()


def momentum():
    return paddle.optimizer.Momentum(0.05)


def stored(name):
    return np.array(static.global_scope().find_var(name).get_tensor()).copy()


def overwrite(name, array):
    tensor = static.global_scope().find_var(name).get_tensor()
    tensor.set(array.astype("float32"), paddle.CPUPlace())


def operator_count(program):
    return len(program.global_block().ops)


def new_process():
    """Guards that give new programs, a new scope and new generated names."""
    paddle.utils.unique_name.switch()
    return static.program_guard(static.Program(), static.Program()), static.scope_guard(
        static.Scope()
    )


@pytest.fixture(autouse=True)
def _static_mode(fresh_asp):
    paddle.enable_static()
    programs, scope = new_process()
    with programs, scope:
        yield
    paddle.disable_static()


@pytest.mark.parametrize("cls", ["SGD", "Momentum", "Adam", "AdamW", "RMSProp", "Lamb"])
def test_masks_hold_against_warm_optimizer_state(cls):
    job = Job().start(getattr(paddle.optimizer, cls)(0.01))
    job.train()
    expected = nm_reference(stored("fc_1.w_0"))

    job.assert_trains_sparse()

    assert ((stored("fc_1.w_0") != 0) == expected).all()


@pytest.mark.slow
def test_a_saved_inference_model_is_sparse_and_has_no_masks(tmp_path):
    job = Job().start()
    job.assert_trains_sparse()
    expected = job.feed["x"]
    for index in range(3):
        expected = expected @ stored(f"fc_{index}.w_0") + stored(f"fc_{index}.b_0")
        expected = np.tanh(expected) if index < 2 else expected

    prefix = str(tmp_path / "net")
    static.save_inference_model(prefix, [job.x], [job.output], job.executor, program=job.main)

    assert not any(b"asp_mask" in file.read_bytes() for file in tmp_path.iterdir())
    with static.scope_guard(static.Scope()):
        program, _, outputs = static.load_inference_model(prefix, job.executor)
        (served,) = job.executor.run(program, feed=job.feed, fetch_list=outputs)
    np.testing.assert_allclose(served, expected, atol=1e-5)


@pytest.mark.parametrize("writer", [asp, pytest.param(original, marks=needs_paddle_2)])
def test_masks_persist_through_save_and_load(writer, tmp_path):
    job = Job().start(module=writer)
    masks = writer.prune_model(job.main)
    job.train()
    static.save(job.main, str(tmp_path / "run"))
    job.train()
    expected = stored("fc_1.w_0")

    programs, scope = new_process()
    with programs, scope:
        resumed = Job().start()
        static.load(resumed.main, str(tmp_path / "run"), resumed.executor)
        resumed.train()

        assert ((stored("fc_1.w_0") != 0) == masks["fc_1.w_0"]).all()
        np.testing.assert_array_equal(stored("fc_1.w_0"), expected)


@needs_paddle_2
def test_masks_and_trained_weights_are_those_of_paddles_asp():
    def run(module):
        paddle.seed(1)
        programs, scope = new_process()
        with programs, scope:
            convolution = lambda x: static.nn.conv2d(x, 8, 3, act="relu")  # noqa: E731
            job = Job(lambda x: static.nn.fc(static.nn.fc(convolution(x), 8), 4), (2, 4, 5, 5))
            module.set_excluded_layers(["fc_1"], job.main)
            masks = module.prune_model(job.start(module=module).main)
            job.train()
            return masks, {name: stored(name) for name in ("conv2d_0.w_0", *WEIGHTS[:2])}

    for ours, theirs in zip(run(asp), run(original)):
        assert list(ours) == list(theirs)
        for name in ours:
            np.testing.assert_array_equal(ours[name], theirs[name], strict=True)


@pytest.mark.parametrize(
    ("product", "axis"),
    [
        (lambda x, w: paddle.matmul(x, w), 0),
        (lambda x, w: paddle.matmul(x, w, transpose_y=True), 1),
        (lambda x, w: paddle.matmul(w, x, transpose_y=True), 1),
        (lambda x, w: paddle.matmul(w, x, transpose_x=True, transpose_y=True), 0),
        (lambda x, w: paddle.matmul(x, w.t()), 1),
        (lambda x, w: paddle.matmul(x, w.astype("float64").T.astype("float32"), False, True), 0),
        (lambda x, w: paddle.addmm(x, x, w), 0),
        (lambda x, w: static.nn.cond(x.sum() < 99, lambda: x @ w.t(), lambda: x + 1), 1),
    ],
)
def test_the_reduction_axis_comes_from_the_operator(product, axis):
    job = Job(lambda x: product(x, paddle.create_parameter([8, 8], "float32", name="any"))).start()
    expected = nm_reference(stored("any"), axis=axis)

    job.assert_trains_sparse(["any"])

    assert ((stored("any") != 0) == expected).all()


def test_a_layer_stands_for_its_program_and_takes_structured_names():
    model = nn.Sequential(
        ("conv", nn.Conv2D(8, 8, 3, groups=2)), ("flat", nn.Flatten()), ("mlp", MLP())
    )
    job = Job(model, (2, 8, 3, 3)).start()
    expected = nm_reference(stored("conv2d_0.w_0"), axis=1)
    asp.set_excluded_layers("mlp.head")

    assert list(asp.prune_model(model)) == ["conv2d_0.w_0", "linear_0.w_0"]
    job.train()

    assert ((stored("conv2d_0.w_0") != 0) == expected).all()
    assert stored("linear_1.w_0").all()


def test_exclusions_are_whole_names_and_belong_to_one_program():
    def forward(x):
        for name in ("need", "need_sparse", "other"):
            x = static.nn.fc(x, 8, name=name)
        return x

    job = Job(forward)
    asp.set_excluded_layers("need", job.main)
    asp.set_excluded_layers("other", elsewhere := static.Program())
    asp.reset_excluded_layers(elsewhere)

    job.start().assert_trains_sparse(["need_sparse.w_0", "other.w_0"])

    assert stored("need.w_0").all()
    assert static.global_scope().find_var("need.w_0.asp_mask") is None


def test_each_weight_left_dense_is_named_with_its_reason():
    def forward(x):
        both, scale = (
            paddle.create_parameter([8, 8], "float32", name=n) for n in ("both", "scale")
        )
        table = nn.Embedding(8, 8)
        x = x @ both @ both.t() + scale.sum(axis=0) + table(paddle.arange(6))
        return static.nn.fc(static.nn.fc(x @ table.weight.t(), 2, name="fc_0"), 4, name="fc_1")

    job = Job(forward).start()
    with pytest.warns(UserWarning, match="stay dense") as caught:
        masks = asp.prune_model(job.main)

    assert {name: mask.mean() for name, mask in masks.items()} == {"fc_0.w_0": 0.5, "fc_1.w_0": 1}
    for reason in (
        "both: used by",
        "scale: not used",
        "0.w_0: tied to",
        "fc_1.w_0: reduction axis",
    ):
        assert reason in str(caught[-1].message)


def test_added_layers_and_pruning_functions():
    model = nn.Sequential(nn.Conv2DTranspose(8, 4, 1), nn.Flatten(), nn.Linear(4, 4))
    asp.add_supported_layer(nn.Conv2DTranspose)
    asp.add_supported_layer("linear_0", lambda w, *_: (np.full_like(w, 2), np.eye(4)))
    job = Job(model, (2, 8, 1, 1)).start()
    expected = nm_reference(stored("conv2d_transpose_0.w_0"), axis=0)

    asp.prune_model(job.main)

    assert (stored("linear_0.w_0") == 2 * np.eye(4)).all()
    job.train()
    assert ((stored("linear_0.w_0") != 0) == np.eye(4)).all()
    assert ((stored("conv2d_transpose_0.w_0") != 0) == expected).all()


def test_two_optimizers_each_mask_after_their_own_update():
    job = Job()
    parameters = {p.name: p for p in job.main.global_block().all_parameters()}
    for names in (WEIGHTS[:2], WEIGHTS[1:]):
        chosen = [parameters[name] for name in names]
        asp.decorate(momentum()).minimize(job.loss, parameter_list=chosen)
    job.executor.run(job.startup)

    job.assert_trains_sparse()


def test_updates_inside_branches_are_masked():
    job = Job()
    step = lambda: asp.decorate(momentum()).minimize(job.loss * 1.0) and None  # noqa: E731
    static.nn.cond(job.x.sum() < 99, step, step)
    job.executor.run(job.startup)

    job.assert_trains_sparse()


def test_paddle_model_in_static_mode():
    network, spec = MLP(), static.InputSpec([None, 8], name="x")
    model = paddle.Model(network, [spec], [static.InputSpec([None, 4], name="y")])
    model.prepare(asp.decorate(momentum()), nn.MSELoss())
    data = [np.random.rand(6, 8).astype("float32")], [np.ones((6, 4), "float32")]
    model.train_batch(*data)
    asp.set_excluded_layers("head")

    masks = asp.prune_model(network)
    model.train_batch(*data)

    assert list(masks) == [network.body.weight.name]
    assert (stored(network.body.weight.name) != 0).mean() == 0.5


def test_a_clone_that_lacks_the_exclusions_is_refused():
    job = Job()
    test_program = job.main.clone()
    asp.set_excluded_layers("fc_1", job.main)
    job.start()

    with pytest.raises(RuntimeError, match=r'"fc_1.w_0".*same exclusions'):
        asp.prune_model(test_program)
    with pytest.raises(RuntimeError, match=r'another program excludes "fc_1.w_0"'):
        asp.prune_model(test_program, with_mask=False)
    assert all(stored(name).all() for name in WEIGHTS)

    asp.set_excluded_layers([], test_program)
    assert list(asp.prune_model(test_program, with_mask=False)) == WEIGHTS


def test_an_exclusion_that_matches_nothing_is_refused():
    job = Job().start()
    asp.set_excluded_layers("fc", job.main)

    with pytest.raises(ValueError, match=r"\['fc'\] match nothing"):
        asp.prune_model(job.main)
    assert all(stored(name).all() for name in WEIGHTS)


def assert_updates_keep_the_masks(job, run):
    masks, before = asp.prune_model(job.main), stored("fc_1.w_0")

    for _ in range(3):
        run()

    assert (stored("fc_1.w_0") != before).any()
    assert all(((stored(name) != 0) == masks[name]).all() for name in WEIGHTS)


FORMS = {
    "itself": lambda program: program,
    "clone": lambda program: program.clone().clone(),
    "compiled": static.CompiledProgram,
}


@pytest.mark.parametrize(
    "form", ["itself", "clone", pytest.param("compiled", marks=needs_paddle_2)]
)
def test_every_form_of_a_program_is_masked_with_nothing_fetched(form):
    job = Job().start()
    program = FORMS[form](job.main)

    assert_updates_keep_the_masks(job, lambda: job.executor.run(program, job.feed, use_prune=True))


@needs_paddle_2
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("fetched", ["all", "one", "with gradients"])
def test_fetching_updates_does_not_drop_their_masks(form, fetched):
    job = Job()
    updates, gradients = momentum().minimize(job.loss)
    new_pass("sparse_masks").apply([job.main], [job.startup])
    job.executor.run(job.startup)
    one = [op for op in updates if op.input("Param") == ["fc_1.w_0"]]
    chosen = {"all": updates, "one": one, "with gradients": (updates, gradients)}[fetched]
    program = FORMS[form](job.main)

    assert_updates_keep_the_masks(job, lambda: job.executor.run(program, job.feed, [chosen]))


def test_a_mask_that_exists_is_renewed_even_without_with_mask():
    job = Job().start()
    asp.prune_model(job.main, n=1)

    asp.prune_model(job.main, n=3, with_mask=False)
    job.train()

    assert (stored("fc_0.w_0") != 0).mean() == 0.25


def test_a_test_program_can_be_pruned_for_the_training_program():
    job = Job()
    test_program = job.main.clone()
    job.start()

    masks = asp.prune_model(test_program)
    job.train()

    assert ((stored("fc_0.w_0") != 0) == masks["fc_0.w_0"]).all()


@pytest.mark.parametrize("optimizer", [None, momentum])
def test_a_program_without_masks_is_refused_unless_it_is_for_inference(optimizer):
    job = Job()
    if optimizer:
        optimizer().minimize(job.loss)
    job.executor.run(job.startup)

    with pytest.raises(RuntimeError, match=r'no mask follows the update of "fc_0.w_0"'):
        asp.prune_model(job.main)

    assert all(stored(name).all() for name in WEIGHTS)
    asp.prune_model(job.main, with_mask=False)
    assert all(asp.check_sparsity(stored(name).T) for name in WEIGHTS)


def test_missing_and_bad_values_are_named_and_nothing_changes():
    job = Job()
    with pytest.raises(RuntimeError, match="run the startup program"):
        asp.prune_model(job.main)

    job.start()
    overwrite("fc_2.w_0", np.full((16, 4), np.nan))
    with pytest.raises(ValueError, match=r'"fc_2.w_0" holds NaN'):
        asp.prune_model(job.main)
    assert stored("fc_0.w_0").all()


def test_the_pass_alone_does_what_decorate_does_and_twice_is_harmless():
    job = Job()
    with pytest.raises(ValueError, match=r"after optimizer\.minimize"):
        new_pass("sparse_masks").apply([job.main], [job.startup])
    momentum().minimize(job.loss)
    job.executor.run(job.startup)

    context = PassManager([new_pass("sparse_masks")]).apply([job.main], [job.startup])
    operators = operator_count(job.main)
    new_pass("sparse_masks").apply([job.main], [job.startup])

    assert [applied.name for applied in context.passes] == ["sparse_masks"]
    assert operator_count(job.main) == operators
    job.assert_trains_sparse()


def planned(job, optimizer):
    """The context that Paddle's `auto_parallel` passes need, for a plan with one process."""
    from paddle.distributed.auto_parallel.static.dist_context import DistributedContext

    feeds = {"inputs": [job.x], "labels": []}
    context = DistributedContext(job.main, job.startup, optimizer, job.loss, feeds, {})
    gradients = static.append_backward(job.loss, distop_context=context.dist_op_context)
    return context, gradients


def placed(job, context):
    context.initialize(with_graph=False)
    mesh = paddle.distributed.ProcessMesh([0])
    for op in job.main.global_block().ops:
        context.get_op_dist_attr_for_program(op).process_mesh = mesh
    for variable in job.main.list_vars():
        context.get_tensor_dist_attr_for_program(variable).process_mesh = mesh


@needs_paddle_2
@pytest.mark.parametrize("order", ["mrgf", "rmgf", "rgmf", "rgfm", "auto fmg", "auto rfm"])
def test_a_pass_manager_runs_it_beside_fusion_recompute_and_gradient_merge(order):
    job, optimizer = Job(), momentum()
    context, gradients = planned(job, optimizer)
    optimizer.apply_gradients(gradients)
    placed(job, context)
    shared = {"dist_context": context, "params_grads": gradients, "loss": job.loss}
    segments = {"no_recompute_segments": [], "refined_ops_patterns": []}
    known = {
        "m": new_pass("sparse_masks"),
        "f": new_pass("fuse_gemm_epilogue"),
        "r": new_pass("auto_parallel_recompute", {**shared, **segments}),
        "g": new_pass("auto_parallel_gradient_merge_pass", {**shared, "k_steps": 2}),
    }
    passes = [known[letter] for letter in order.split()[-1]]

    manager = PassManager(passes, auto_solve_conflict=order.startswith("auto"))
    applied = manager.apply([job.main], [job.startup]).passes
    job.executor.run(job.startup)

    assert sorted(p.name for p in applied) == sorted(p.name for p in passes)
    job.assert_trains_sparse()


@needs_paddle_2
@pytest.mark.parametrize("fusion", ["fuse_elewise_add_act", "fuse_gemm_epilogue"])
def test_it_is_not_skipped_after_a_fusion_pass(fusion):
    job = Job(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)))
    momentum().minimize(job.loss)
    passes = [new_pass(fusion), new_pass("sparse_masks")]

    PassManager(passes, auto_solve_conflict=False).apply([job.main], [job.startup])
    job.executor.run(job.startup)
    masks = asp.prune_model(job.main)

    kinds = [op.type for op in job.main.global_block().ops]
    assert any(kind.startswith("fused_") for kind in kinds)
    assert kinds.count("elementwise_mul") == len(masks) == 2
    assert ((stored("linear_0.w_0") != 0) == masks["linear_0.w_0"]).all()


@needs_paddle_2
def test_it_follows_the_amp_pass():
    job, optimizer = Job(), momentum()
    context, gradients = planned(job, optimizer)
    placed(job, context)
    lists = {"custom_white_list": [], "custom_black_list": [], "custom_black_varnames": []}
    options = {"dist_context": context, "params_grads": gradients, "loss": job.loss, **lists}
    new_pass("auto_parallel_amp", {"dtype": "bfloat16", **options}).apply([job.main], [job.startup])
    optimizer.apply_gradients(gradients)

    new_pass("sparse_masks").apply([job.main], [job.startup])
    job.executor.run(job.startup)
    masks = asp.prune_model(job.main)

    # A CPU cannot run these bfloat16 products, so this checks the program and the scope.
    ops = job.main.global_block().ops
    assert any(op.type == "cast" and op.input("X") == ["fc_1.w_0"] for op in ops)
    assert [op.output("Out")[0] for op in ops[-3:]] == list(masks) == WEIGHTS
    assert stored("fc_1.w_0.asp_mask").mean() == 0.5


@needs_paddle_2
@pytest.mark.parametrize("wrapper", ["amp", "gradient merge", "recompute"])
def test_over_paddles_static_wrappers(wrapper):
    job = Job()
    if wrapper == "amp":
        # With loss scaling and its checks; a CPU has no float16 products.
        lists = static.amp.CustomOpLists(custom_black_list=["mul"])
        optimizer = static.amp.decorate(momentum(), lists)
    elif wrapper == "gradient merge":
        optimizer = paddle.incubate.optimizer.GradientMergeOptimizer(momentum(), k_steps=2)
    else:
        optimizer = paddle.incubate.optimizer.RecomputeOptimizer(momentum())
        optimizer._set_checkpoints(job.hidden)

    job.start(optimizer).assert_trains_sparse()


@needs_paddle_2
def test_half_precision_weights_and_their_masters_are_masked():
    def forward(x):
        weight = paddle.create_parameter([8, 8], "bfloat16", name="half", default_initializer=ramp)
        return x @ weight.astype("float32")

    start = np.random.permutation(64).reshape(8, 8).astype("float32") + 1
    ramp = nn.initializer.Assign(start)
    optimizer = paddle.optimizer.AdamW(0.05, multi_precision=True)
    job = Job(forward).start(optimizer)
    (master,) = (variable.name for variable in optimizer._master_weights.values())

    masks = asp.prune_model(job.main)

    assert (masks["half"] == nm_reference(start)).all()
    assert (stored(master) == start * masks["half"]).all()
    assert ((stored("half") != 0) == masks["half"]).all()
    ops = job.main.global_block().ops[-3:]
    assert [op.type for op in ops] == ["elementwise_mul", "cast", "elementwise_mul"]
    assert [op.output("Out")[0] for op in ops[::2]] == ["half", master]
    update = next(op for op in job.main.global_block().ops if op.type == "adamw")
    cut = job.main._prune([update]).global_block().ops[-4:]
    assert [op.type for op in cut] == ["adamw", "elementwise_mul", "cast", "elementwise_mul"]


@needs_paddle_3
def test_a_master_weight_is_masked_after_each_update_in_pir():
    # Paddle's CPU build makes no masters in PIR, so this gives one to its SGD operator by hand.
    weight = paddle.create_parameter([8, 8], "float32", name="any")
    job = Job(lambda x: x @ weight)
    ones = nn.initializer.Constant(1.0)
    master = paddle.pir.core.create_persistable_value("float32", [8, 8], "copy", initializer=ones)
    (gradient,) = static.gradients(job.loss, weight)
    paddle._C_ops.sgd_(weight, paddle.full([1], 0.1), gradient, master, True)
    new_pass("sparse_masks").apply([job.main], [job.startup])
    job.executor.run(job.startup)

    mask = asp.prune_model(job.main)["any"]
    assert (stored("copy") == mask).all()
    overwrite("copy", np.ones((8, 8)))
    job.train(1)

    assert ((stored("copy") != 0) == mask).all()


def test_the_helpers_work_in_static_mode():
    before = operator_count(static.default_main_program())

    assert asp.check_sparsity(asp.create_mask(np.random.rand(4, 8)))
    assert not paddle.in_dynamic_mode()
    assert operator_count(static.default_main_program()) == before


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"FLAGS_enable_pir_api": "0"}][: 1 + PADDLE_3])
def test_the_static_example(flags, tmp_path):
    printed = run_python(ROOT / "examples" / "asp_static.py", cwd=tmp_path, env=flags)

    assert printed.splitlines()[-3:] == [
        "need_sparse.w_0: density 0.50, 2:4 True",
        "need_dense.w_0: density 1.00, 2:4 False",
        "head.w_0: density 0.50, 2:4 True",
    ]


LOADED = """
import numpy as np, paddle
from paddle import nn, static
from sparse_layers import asp
model = nn.Sequential(nn.Conv2D(8, 8, 1), nn.BatchNorm2D(8), nn.Flatten(), nn.Linear(8, 8))
paddle.jit.save(model, "net", [static.InputSpec([None, 8, 1, 1])])
paddle.enable_static()
executor = static.Executor()
program, (feed,), fetch = static.load_inference_model("net", executor)
masks = asp.prune_model(program, with_mask=False)
assert [mask.mean() for mask in masks.values()] == [0.5, 0.5]
for name, mask in masks.items():
    assert ((np.array(static.global_scope().find_var(name).get_tensor()) != 0) == mask).all()
executor.run(program, {feed: np.ones((1, 8, 1, 1), "float32")}, fetch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("pir", ["0", "1"] if PADDLE_3 else ["0"])
def test_a_loaded_inference_program_is_pruned(pir, tmp_path):
    run_python("-c", LOADED, cwd=tmp_path, env={"FLAGS_enable_pir_api": pir})
