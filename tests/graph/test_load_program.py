"""What `load_program` opens, what it makes of it, and what it refuses."""

import re
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from architectures import CASES, noise, with_real_statistics
from helpers import MLP, PADDLE_3, ROOT, batch, conv_reference, needs_paddle_3, small_cnn, values
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.quantization import quanters
from paddle.static import InputSpec
from program_helpers import SUFFIX, assert_same, called, exported, predictor, served

import sparse_layers as sl
from sparse_layers._paddle import routines

ROWS = [InputSpec([None, 8], name="rows")]
STORED = ROOT / "tests" / "stored" / "program-v1"


@pytest.fixture
def source(tmp_path):
    return exported(MLP(), ROWS, tmp_path / "source")


@pytest.mark.parametrize(
    "ending", ["", "/inference", f"/inference{SUFFIX}", "/inference.pdiparams"]
)
def test_a_folder_a_prefix_or_either_file_opens(source, ending):
    x = values(batch())

    model = sl.load_program(f"{source}{ending}")

    assert_same([model(rows=paddle.to_tensor(x))], served(source, {"rows": x}))
    assert [(spec.name, list(spec.shape)) for spec in model.input_spec] == [("rows", [-1, 8])]


@pytest.mark.parametrize(
    "file", ["paddle2.pdmodel", pytest.param("paddle3.json", marks=needs_paddle_3)]
)
def test_a_stored_checkpoint_of_a_loaded_model_still_fits_it(file):
    model = sl.load_program(STORED / file)

    sl.load(model, STORED / f"{Path(file).stem}.safetensors")

    assert_same(called(model, [np.load(STORED / "x.npy")]), [np.load(STORED / "y.npy")])
    assert sl.report(model).ok


def test_a_pdmodel_keeps_its_layers_names_and_can_stay_a_pdmodel(tmp_path):
    model, x = sl.load_program(STORED / "paddle2.pdmodel"), np.load(STORED / "x.npy")

    sl.export(model, tmp_path / "net", pdmodel=True)

    assert {"backbone.0.0", "lstm", "head"} <= dict(model.named_sublayers()).keys()
    assert (tmp_path / "net.pdmodel").exists()
    assert_same(served(tmp_path, {"x": x}), called(model, [x]))


def test_batch_norms_are_folded_into_real_layers(tmp_path):
    model = with_real_statistics(small_cnn()[0])

    loaded = sl.load_program(exported(model, [InputSpec([None, 3, None, None])], tmp_path))

    kinds = [type(layer) for layer in loaded.sublayers() if not layer.sublayers()]
    assert kinds == [nn.Conv2D, nn.Conv2D, nn.Conv2D, nn.Linear]
    assert len(loaded.state_dict()) == 8


class Affine(nn.Layer):
    def __init__(self, steps):
        super().__init__()
        self.conv, self.steps = nn.Conv2D(4, 4, 3, padding=1, bias_attr=False), steps
        self.register_buffer("by_channel", paddle.to_tensor(np.abs(noise(4, 1, 1)) + 0.5))
        self.register_buffer("by_column", paddle.to_tensor(np.abs(noise(4)) + 0.5))

    def forward(self, x):
        return self.after(self.conv(x), self.by_channel, self.by_column)

    @paddle.jit.not_to_static
    def after(self, y, channel, column):
        for step in self.steps:
            y = AFFINE_STEPS[step](y, channel, column)
        return y


AFFINE_STEPS = {
    "times channel": lambda y, channel, _: y * channel,
    "from channel": lambda y, channel, _: channel - y,
    "over channel": lambda y, channel, _: y / channel,
    "plus column": lambda y, _, column: y + column,
    "numbers": lambda y, *_: 3 - 0.5 * y,
    "reused": lambda y, channel, _: y * channel + y,
    "square": lambda y, *_: y * y,
}


@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(AFFINE_STEPS)), min_size=1, max_size=4))
def test_folding_any_steps_after_a_product_is_exact(tmp_path_factory, steps):
    model, x = Affine(steps), noise(2, 4, 4, 4)
    folder = exported(model, [InputSpec([None, 4, 4, 4])], tmp_path_factory.mktemp("affine"))

    y = conv_reference(x, values(model.conv.weight), padding=((1, 1), (1, 1)))
    expected = model.after(y, values(model.by_channel), values(model.by_column))
    assert_same(called(sl.load_program(folder), [x]), [expected.astype("float32")])


def test_inputs_and_outputs_keep_their_names_and_order_through_jit_save(tmp_path):
    make, specs, inputs = CASES["BERT"]
    source = exported(make(), specs, tmp_path / "source")
    model, feed = sl.load_program(source), dict(zip(("input_ids", "attention_mask"), inputs[1]))

    again = exported(model, model.input_spec, tmp_path / "again")

    assert predictor(again).get_input_names() == predictor(source).get_input_names()
    assert_same(served(again, feed), served(source, feed))


def test_a_wrong_call_names_the_inputs(source):
    model = sl.load_program(source)

    with pytest.raises(TypeError, match=r"takes \['rows'\]"):
        model(x=batch())
    with pytest.raises(ValueError, match=r'"rows" must have the shape \[-1, 8\]'):
        model(batch()[0])


@pytest.mark.parametrize("use", [sl.sparsify, lambda model: sl.accelerate(model, batch())])
def test_a_layer_from_jit_load_is_pointed_to_load_program(source, use):
    with pytest.raises(ValueError, match="load_program"):
        use(paddle.jit.load(str(source / "inference")))


def test_a_folder_must_hold_one_model(source, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"holds no .*try {re.escape(str(source))}"):
        sl.load_program(tmp_path)
    paddle.jit.save(MLP(), str(source / "other"), ROWS)
    with pytest.raises(FileNotFoundError, match=r"several models \(inference, other\)"):
        sl.load_program(source)


@pytest.mark.parametrize("damage", ["missing", "short", "long", "other"])
def test_weights_that_are_not_the_programs_are_refused(source, tmp_path, damage):
    weights = source / "inference.pdiparams"
    data = weights.read_bytes()
    other = exported(nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 4)), ROWS, tmp_path / "other")
    shutil.copyfile(other / weights.name, weights)
    if damage == "missing":
        weights.unlink()
    elif damage != "other":
        weights.write_bytes(data[:-9] if damage == "short" else data + data)

    with pytest.raises((ValueError, FileNotFoundError), match=r"inference"):
        sl.load_program(source / f"inference{SUFFIX}")


class Branching(MLP):
    def forward(self, x):
        return paddle.static.nn.cond(x.mean() > 0, lambda: self.body(x), lambda: -self.body(x))


class Looping(MLP):
    def forward(self, x):
        while x.sum() < 100:
            x = x.abs() * 2
        return self.body(x)


def test_a_loop_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"control flow.*: while$"):
        sl.load_program(exported(Looping(), ROWS, tmp_path))


def test_an_if_takes_either_branch_or_in_the_old_ir_is_refused(tmp_path):
    source = exported(model := Branching(), ROWS, tmp_path / "source")
    if SUFFIX == ".pdmodel":
        with pytest.raises(ValueError, match=r"control flow.*: conditional_block$"):
            sl.load_program(source)
        return

    sl.export(loaded := sl.load_program(source), tmp_path / "again" / "net")

    for sign in (1, -1):
        x = np.full((2, 8), sign, "float32")
        expected = sign * (x @ model.body.weight.numpy() + model.body.bias.numpy())
        assert_same(called(loaded, [x]), [expected])
        assert_same(served(tmp_path / "again", {loaded.inputs[0].name: x}), [expected])


def edited_pdmodel(folder, kind, **attributes):
    """Save a model in the old IR, and then make its last operator one of `kind`."""
    model = nn.Sequential(nn.Conv2D(4, 4, 1, weight_attr=nn.initializer.Constant(1)), nn.ReLU())
    file = exported(model, [InputSpec([1, 4, 6, 8])], folder, pdmodel=True) / "inference.pdmodel"
    program = paddle.base.core.ProgramDesc(file.read_bytes())
    ops = map(program.block(0).op, range(program.block(0).op_size()))
    op = next(op for op in ops if op.type() == "relu")
    op.set_type(kind)
    for name, value in attributes.items():
        op._set_attr(name, value)
    file.write_bytes(program.serialize_to_string())
    return file


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("fake_quantize_dequantize_moving_average_abs_max", {}),
        ("moving_average_abs_max_scale", {}),
        ("quantize_linear", {}),
        ("relu", {"enable_int8": True}),
    ],
)
def test_a_quantised_pdmodel_is_refused_as_such(tmp_path, kind, attributes):
    with pytest.raises(ValueError, match=rf"quantised already \({kind}\); start from the float"):
        sl.load_program(edited_pdmodel(tmp_path, kind, **attributes))


def test_a_model_from_quantisation_aware_training_is_refused_as_such(tmp_path):
    quanter = quanters.FakeQuanterWithAbsMaxObserver()
    config = paddle.quantization.QuantConfig(activation=quanter, weight=quanter)
    model = paddle.quantization.QAT(config).quantize(MLP())

    with pytest.raises(ValueError, match="quantised already"):
        sl.load_program(exported(model, ROWS, tmp_path))


def test_an_operator_of_paddle_1_runs(tmp_path):
    settings = {"out_h": 12, "out_w": 16, "align_corners": False, "interp_method": "nearest"}
    model = sl.load_program(edited_pdmodel(tmp_path, "nearest_interp", **settings))
    x = noise(1, 4, 6, 8)

    y = x.sum(axis=1, keepdims=True).repeat(4, axis=1).repeat(2, axis=2).repeat(2, axis=3)
    assert_same(called(model, [x]), [y])


@pytest.mark.parametrize("kind", ["py_func", "save", "load", "read_file", "run_program"])
def test_operators_that_run_code_or_touch_files_are_refused(source, tmp_path, kind):
    files = [edited_pdmodel(tmp_path / "old", kind), *source.glob("*.json")]
    for file in files[1:]:
        file.write_text(file.read_text().replace('"1.tanh"', f'"1.{kind}"'))

    for file in files:
        with pytest.raises(ValueError, match=f"run code from the file.*: {kind}$"):
            sl.load_program(file)


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 runs loaded programs without this table")
def test_the_table_of_signatures_agrees_with_paddles_own_header():
    header = Path(paddle.sysconfig.get_include(), "paddle/phi/api/include/api.h").read_text()
    known, checked, wrong = routines.signatures(), 0, []
    for name, text in re.findall(r"^PADDLE_API .*? (\w+)\((.*)\);$", header, re.MULTILINE):
        parts = re.sub(r"\{[^}]*\}|\"[^\"]*\"", "", text).split(", ")
        parts = [part.partition(" =")[0] for part in parts if "Tensor*" not in part]
        declared = (
            sum("Tensor" in p for p in parts),
            [p.split()[-1] for p in parts if "Tensor" not in p],
        )
        checked += name in known
        if name in known and known[name] != declared:
            wrong.append(name)

    assert checked > 400
    assert wrong == []


def test_a_head_that_was_tied_stays_dense_unless_it_is_forced(tmp_path):
    model = sl.sparsify(
        sl.load_program(exported(CASES["BERT"].make(), CASES["BERT"].specs, tmp_path))
    )

    (head,) = (layer for layer in sl.report(model).layers if layer.shape == (32, 50))
    assert head.sparsity < 0.05
    assert "tied to an embedding" in head.reason


def test_a_frozen_weight_with_a_name_of_its_own_is_a_layer(tmp_path):
    frozen = nn.Linear(8, 4, weight_attr=paddle.ParamAttr("frozen_w", trainable=False))

    assert sl.report(sl.sparsify(sl.load_program(exported(frozen, ROWS, tmp_path)))).sparsity == 0.5
