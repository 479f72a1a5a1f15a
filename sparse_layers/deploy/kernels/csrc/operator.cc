// The Paddle operators. Saved programs name their inputs and attributes, which must never change.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

// Paddle's own builds of custom operators define this; its headers are incomplete otherwise.
#define PADDLE_WITH_CUSTOM_KERNEL
// Not paddle/extension.h, which brings in Python and takes four times as long to compile.
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/enforce.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/core/tensor_utils.h"

#include "chain.h"
#include "compute.h"

namespace sparse_layers {
namespace {

// Each header depends on the earlier ones. They share this file, since Paddle's compile slowly.
#include "op_support.h"
#include "op_memory.h"
#include "op_input.h"
#include "op_steps.h"
#include "op_product.h"
#include "op_reductions.h"
#include "op_attention.h"
#include "op_chain.h"
#include "op_chain_run.h"
#include "op_resize.h"

// Paddle reads the inputs of an operator from these functions' signatures.
using Type = const DataType&;
using Types = std::vector<DataType>;
using Maybe = Optional<DataType>;
Types layer_type(Type, const Types&) { return {DataType::FLOAT32}; }
Types chain_type(Type, const Types&, Type) { return {DataType::FLOAT32}; }
Types unary_type(Type) { return {DataType::FLOAT32}; }
Types gate_type(Type, Type) { return {DataType::FLOAT32}; }
Types layer_norm_type(Type, Type, Type) { return {DataType::FLOAT32}; }
Types attention_type(Type, Type, Type, Maybe) { return {DataType::FLOAT32}; }
Types resize_type(Type, Maybe, Optional<Types>, Maybe) { return {DataType::FLOAT32}; }
Types fixed_layer_type(Type, Type, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe) {
  return {DataType::FLOAT32};
}

}  // namespace
}  // namespace sparse_layers

PD_BUILD_OP(sparse_layers_input)
    .Inputs({"X"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::input));

PD_BUILD_GRAD_OP(sparse_layers_input)
    .Inputs({paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(sparse_layers::input_gradient));

PD_BUILD_OP(sparse_layers_layer)
    .Inputs({"X", paddle::Vec("Operands")})
    .Attrs({"inputs: int", "outputs: int", "window: std::vector<int>", "channels_last: bool",
            "steps: std::string", "numbers: std::vector<float>"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::layer))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::layer_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::layer_type));

PD_BUILD_GRAD_OP(sparse_layers_layer)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(sparse_layers::backward));

PD_BUILD_OP(sparse_layers_chain)
    .Inputs({"X", paddle::Vec("Operands"), "Factors"})
    .Attrs({"links: std::vector<int>", "steps: std::vector<std::string>",
            "numbers: std::vector<float>", "lengths: std::vector<int>"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::chain))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::chain_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::chain_type));

PD_BUILD_GRAD_OP(sparse_layers_chain)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(sparse_layers::backward));

PD_BUILD_OP(sparse_layers_pool)
    .Inputs({"X"})
    .Attrs({"window: std::vector<int>"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::pool))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::pool_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::unary_type));

PD_BUILD_OP(sparse_layers_average_pool)
    .Inputs({"X"})
    .Attrs({"window: std::vector<int>"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::average_pool))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::pool_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::unary_type));

PD_BUILD_OP(sparse_layers_gate)
    .Inputs({"X", "Factors"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::gate))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::gate_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::gate_type));

PD_BUILD_OP(sparse_layers_softmax)
    .Inputs({"X"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::softmax))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::softmax_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::unary_type));

PD_BUILD_OP(sparse_layers_layer_norm)
    .Inputs({"X", "Gamma", "Beta"})
    .Attrs({"epsilon: float"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::layer_norm))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::layer_norm_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::layer_norm_type));

PD_BUILD_OP(sparse_layers_attention)
    .Inputs({"Q", "K", "V", paddle::Optional("Mask")})
    .Attrs({"axes: std::vector<int>", "scale: float"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::attention))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::attention_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::attention_type));

PD_BUILD_OP(sparse_layers_resize)
    .Inputs({"X", paddle::Optional("Size"), paddle::Optional(paddle::Vec("Sides")),
             paddle::Optional("Scale")})
    .Attrs({"method: std::string", "axes: std::string", "output: std::vector<int>",
            "factors: std::string", "align_corners: bool", "align_mode: int"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::resize))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::resize_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::resize_type));

PD_BUILD_OP(sparse_layers_product)
    .Inputs({"X", "Packed", paddle::Optional("Bias"), paddle::Optional("Mean"),
             paddle::Optional("Variance"), paddle::Optional("Gamma"), paddle::Optional("Beta"),
             paddle::Optional("Residual")})
    .Attrs({"inputs: int", "outputs: int", "window: std::vector<int>", "channels_last: bool",
            "epsilon: float", "activation: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::fixed_layer))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::fixed_layer_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::fixed_layer_type));

PD_BUILD_GRAD_OP(sparse_layers_product)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(sparse_layers::backward));
