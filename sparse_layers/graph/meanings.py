"""The one table of what each kind of operator means, and the questions that passes ask of it.

Kinds, slots and attributes have PIR's names. An operator that is not in the table still loads and
runs, but no pass rewrites it, and no channels pass through it.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from .._paddle.operators import Operator, Value


class Family(Enum):
    """Operators that treat their axes alike. `channels/rules` gives a family its rule."""

    PRODUCT = auto()
    CONVOLUTION = auto()
    LOOKUP = auto()
    RECURRENT = auto()
    EINSUM = auto()
    ELEMENTWISE = auto()
    SOFTMAX = auto()
    ALONG_AXIS = auto()  # works along its `axis`, and treats all places on the others alike
    COPY = auto()
    CAST = auto()  # a copy with another dtype, or without a gradient
    PER_CHANNEL = auto()
    LAYER_NORM = auto()
    REDUCTION = auto()
    TRANSPOSE = auto()
    RESHAPE = auto()
    SHUFFLE = auto()  # moves channels among themselves, or to and from pixels
    REPEAT = auto()
    SLICE = auto()
    CONCAT = auto()
    SPLIT = auto()
    GATED = auto()
    SHAPE_ONLY = auto()


class Meaning(NamedTuple):
    """What the passes know of a kind of operator.

    Attributes:
        known: The input slots and settings, of either IR, that every rewrite takes into account.
            An operator that has any other is left alone. If there are none, every one is.
        slots: The names of its first inputs, in PIR's order, since a `.json` file has no names.
    """

    family: Family
    known: str = ""
    slots: str = "x y"


_PRODUCT = "x y transpose_x transpose_y alpha x_num_col_dims"
_LINEAR = "input weight bias transpose_weight in_num_col_dims"
_CONVOLUTION = """
    x input filter output_size output_padding strides paddings padding_algorithm dilations groups
    data_format
"""
# All but the first four say how the table trains.
_EMBEDDING = """
    x ids weight padding_idx is_test sparse is_sparse grad_inplace is_distributed remote_prefetch
    entry entry_config table_class table_names trainer_id epmap height_sections
"""
_RECURRENT = """
    x input prestate pre_state weightlist weight_list sequencelength sequence_length
    dropout_state_in dropout_prob is_bidirec input_size hidden_size num_layers mode seed is_test
"""
_BATCH_NORM = """
    x mean variance scale bias momentumtensor momentum epsilon data_format is_test use_global_stats
    trainable_statistics
"""
_POOL = """
    x kernel_size strides paddings padding_algorithm ceil_mode exclusive data_format pooling_type
    global_pooling adaptive
"""
_RESIZE = """
    x out_size outsize size_tensor sizetensor scale_tensor scale data_format out_d out_h out_w
    interp_method align_corners align_mode
"""
_TABLE = {
    "matmul legacy_matmul mul matmul_with_flatten": Meaning(Family.PRODUCT, _PRODUCT),
    "fc linear_v2": Meaning(Family.PRODUCT, _LINEAR, "input weight"),
    "gemm_epilogue fused_gemm_epilogue": Meaning(Family.PRODUCT),
    "bmm": Meaning(Family.PRODUCT),
    "einsum": Meaning(Family.EINSUM),
    "addmm": Meaning(Family.PRODUCT, slots="input x y"),
    "conv2d conv3d depthwise_conv2d conv2d_transpose conv3d_transpose depthwise_conv2d_transpose": (
        Meaning(Family.CONVOLUTION, _CONVOLUTION, "input filter")
    ),
    "embedding": Meaning(Family.LOOKUP, _EMBEDDING, "x weight"),
    "c_embedding": Meaning(Family.LOOKUP, slots="weight x"),
    "rnn": Meaning(Family.RECURRENT, _RECURRENT),
    "add subtract multiply divide": Meaning(Family.ELEMENTWISE, "x y axis"),
    "relu relu6 hardswish silu swish sigmoid": Meaning(Family.ELEMENTWISE, "x"),
    "gelu": Meaning(Family.ELEMENTWISE, "x approximate"),
    "hardsigmoid": Meaning(Family.ELEMENTWISE, "x slope offset"),
    "leaky_relu": Meaning(Family.ELEMENTWISE, "x negative_slope"),
    "scale": Meaning(Family.ELEMENTWISE, "x scale bias bias_after_scale"),
    "softmax": Meaning(Family.SOFTMAX, "x axis"),
    "log_softmax": Meaning(Family.SOFTMAX),
    "cumsum flip roll gather index_select p_norm": Meaning(Family.ALONG_AXIS),
    "dropout": Meaning(
        Family.ELEMENTWISE, "x p dropout_prob mode is_test seed seed_tensor fix_seed"
    ),
    "elu selu celu mish hardtanh tanh softplus softsign logsigmoid": Meaning(Family.ELEMENTWISE),
    "maximum minimum where clip expand expand_as add_n": Meaning(Family.ELEMENTWISE),
    "tile repeat_interleave": Meaning(Family.REPEAT),
    "exp log abs square sqrt rsqrt pow elementwise_pow erf sin cos reciprocal": Meaning(
        Family.ELEMENTWISE
    ),
    "assign memcpy memcpy_d2h memcpy_h2d": Meaning(Family.COPY, "x dst_place_type"),
    "cast": Meaning(Family.CAST),
    "share_data": Meaning(Family.CAST, "x"),
    "batch_norm": Meaning(Family.PER_CHANNEL, _BATCH_NORM),
    "pool2d": Meaning(Family.PER_CHANNEL, _POOL),
    "nearest_interp bilinear_interp": Meaning(Family.PER_CHANNEL, _RESIZE),
    "instance_norm group_norm prelu pool3d pad3d bicubic_interp": Meaning(Family.PER_CHANNEL),
    "linear_interp trilinear_interp max_pool2d_with_index grid_sample roi_align affine_channel": (
        Meaning(Family.PER_CHANNEL)
    ),
    "layer_norm": Meaning(Family.LAYER_NORM, "x scale bias epsilon begin_norm_axis"),
    "sum mean max min": Meaning(Family.REDUCTION),
    "transpose": Meaning(Family.TRANSPOSE, "x perm"),
    "reshape flatten squeeze unsqueeze": Meaning(Family.RESHAPE),
    "channel_shuffle pixel_shuffle pixel_unshuffle": Meaning(Family.SHUFFLE),
    "slice strided_slice": Meaning(Family.SLICE),
    "concat stack": Meaning(Family.CONCAT),
    "split split_with_num unbind unstack": Meaning(Family.SPLIT),
    "swiglu": Meaning(Family.GATED),
    "full": Meaning(Family.SHAPE_ONLY, "shape dtype value str_value place place_type force_cpu"),
    "full_like shape shape64": Meaning(Family.SHAPE_ONLY),
}
MEANINGS = {kind: meaning for kinds, meaning in _TABLE.items() for kind in kinds.split()}


def family_of(op: Operator) -> Family | None:
    return MEANINGS[op.kind].family if op.kind in MEANINGS else None


def is_known(op: Operator) -> bool:
    """Whether a pass may rewrite `op`: the table names each of its input slots and settings."""
    known = MEANINGS[op.kind].known.split() if op.kind in MEANINGS else []
    return bool(known) and {*op.inputs, *op.settings} <= set(known)


def operand(op: Operator, slot: str) -> Value:
    """Return the one value in an input slot."""
    return op.inputs[slot][0]


def main_input(op: Operator) -> Value:
    """Return the value that an operator works on, unlike its weight or its settings."""
    return next(operand(op, slot) for slot in ("x", "input", "ids", "0") if slot in op.inputs)


def factors_of(product: Operator) -> list[tuple[str, bool]]:
    """Return the slots of a matrix product's two factors, each with whether it is transposed."""
    slots = MEANINGS[product.kind].slots.split()[-2:]
    return [(slot, bool(product.attributes.get(f"transpose_{slot}"))) for slot in slots]


def multiplied_by(op: Operator) -> list[Value]:
    """Return the operands that an operator's result is proportional to, but for a bias."""
    if op.kind.endswith("_norm"):
        return op.inputs.get("scale", [])
    if op.kind == "multiply" or family_of(op) in (
        Family.PRODUCT,
        Family.CONVOLUTION,
        Family.LOOKUP,
    ):
        return [value for slot, own in op.inputs.items() if slot != "bias" for value in own]
    return []


def flattened_from(product: Operator) -> int | None:
    """Return the axis from which a product merges the axes of its input, if it merges any."""
    leading = product.attributes.get("x_num_col_dims", product.attributes.get("in_num_col_dims"))
    return leading if leading is not None and leading < len(main_input(product).shape) - 1 else None


def channel_axis(op: Operator) -> int:
    """Return the axis of the channels in an operator's data format."""
    return -1 if str(op.attributes.get("data_format", "")).endswith("C") else 1


def scale_and_shift(op: Operator) -> tuple[float, float] | None:
    """Return `(a, b)` if `op` computes `a * x + b` with constant numbers."""
    found = op.attributes
    if op.kind != "scale" or not is_known(op) or not {"scale", "bias"} <= found.keys():
        return None
    return found["scale"], found["bias"] * (1 if found["bias_after_scale"] else found["scale"])


def is_frozen_norm(op: Operator) -> bool:
    """Whether `op` is a batch norm that uses its stored statistics, not the batch's."""
    if op.kind != "batch_norm" or not is_known(op):
        return False
    found = op.attributes
    return found["use_global_stats"] or (found["is_test"] and not found["trainable_statistics"])


def is_inference_dropout(op: Operator) -> bool:
    """Whether `op` is a dropout that drops nothing. In one mode it still scales its input."""
    return op.kind == "dropout" and is_known(op) and op.attributes["is_test"]


def writes_in_place(op: Operator) -> bool:
    """Whether `op` may change a value. A frozen norm only lists its statistics as outputs."""
    return op.overwrites and not is_frozen_norm(op)
