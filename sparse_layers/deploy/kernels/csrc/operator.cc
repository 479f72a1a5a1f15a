// The Paddle operator. Saved programs name its inputs and attributes, so they must never change.
#include <algorithm>
#include <cmath>
#include <map>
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
#include "product.h"

namespace sparse_layers {
namespace {

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;
template <typename T>
using Optional = const paddle::optional<T>&;

constexpr int64_t kUnknown = -1;  // a size, while a program is being built
constexpr int kSamePadding = -1;

std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << "[";
  for (size_t i = 0; i < shape.size(); ++i) text << (i ? ", " : "") << shape[i];
  return text << "]";
}

// Throws Paddle's own exception, which becomes a ValueError. Any other type aborts the process.
[[noreturn]] void refuse(const std::string& message) {
  PADDLE_THROW(phi::errors::InvalidArgument("%s", message));
}

// Throws a ValueError whose message joins `words`, unless `holds` is true.
template <typename... Words>
void require(bool holds, const Words&... words) {
  if (holds) return;
  std::ostringstream text;
  (text << ... << words);
  refuse(text.str());
}

// The output shape and convolution axes of a layer, for one input shape.
struct Geometry {
  int64_t images = 1;
  Axis down, across;
  Shape output;

  // `window` is empty for a Linear. Otherwise it holds the kernel size, stride, dilation, padding
  // before and padding after along the height, and then along the width.
  Geometry(const Shape& x, int inputs, int outputs, const std::vector<int>& window,
           bool channels_last)
      : output(x) {
    const bool linear = window.empty();
    require(linear ? channels_last : window.size() == 10, "the operator's window is malformed");
    require(linear ? !x.empty() : x.size() == 4, "a sparse ", linear ? "Linear" : "Conv2D",
            " needs an input with ", linear ? "at least one axis" : "four axes", ", got shape ", x);
    const size_t channel = channels_last ? x.size() - 1 : 1;
    require(x[channel] == inputs || x[channel] == kUnknown, "this sparse layer needs ", inputs,
            " inputs along axis ", channel, ", got shape ", x);
    output[channel] = outputs;
    if (linear) {
      for (size_t i = 0; i < channel; ++i) images *= x[i];
      return;
    }
    const size_t height = channels_last ? 1 : 2;
    images = x[0];
    down = slide(x[height], &window[0]), across = slide(x[height + 1], &window[5]);
    output[height] = down.out, output[height + 1] = across.out;
  }

  // Returns one axis of a convolution, from its input size and its five numbers in `window`.
  static Axis slide(int64_t size, const int* window) {
    Axis axis = {size, kUnknown, window[0], window[1], window[2], window[3]};
    require(*std::min_element(window, window + 3) > 0 &&
                (window[3] == kSamePadding || std::min(window[3], window[4]) >= 0),
            "the operator's window is malformed");
    if (size == kUnknown) return axis;
    const int64_t reach = (axis.kernel - 1) * axis.dilation + 1;
    if (window[3] == kSamePadding) {
      axis.out = (size + axis.stride - 1) / axis.stride;
      axis.padding = std::max<int64_t>(0, (axis.out - 1) * axis.stride + reach - size) / 2;
      return axis;
    }
    const int64_t padded = size + window[3] + window[4];
    require(padded >= reach, "a kernel that spans ", reach, " does not fit an input of ", padded,
            " with its padding");
    axis.out = (padded - reach) / axis.stride + 1;
    return axis;
  }
};

Activation activation_named(const std::string& name) {
  static const std::map<std::string, Activation> known = {
      {"none", Activation::kNone},          {"relu", Activation::kRelu},
      {"relu6", Activation::kRelu6},        {"hardswish", Activation::kHardSwish},
      {"silu", Activation::kSilu},          {"gelu", Activation::kGelu},
      {"gelu_tanh", Activation::kGeluTanh},
  };
  require(known.count(name), "unknown activation \"", name, "\"; upgrade sparse_layers");
  return known.at(name);
}

// Converts a tensor from oneDNN's blocked layout to the plain one, with Paddle's own kernel.
// Paddle 3's predictor does this for its own operators, but not for custom ones.
Tensor plain(const Tensor& tensor) {
  if (!tensor.is_dense_tensor() || tensor.layout() != phi::DataLayout::ONEDNN) return tensor;
  const phi::Kernel& kernel = phi::KernelFactory::Instance().SelectKernel(
      "onednn_to_paddle_layout", {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, tensor.dtype()});
  require(kernel.IsValid(),
          "this Paddle cannot give sparse kernels a oneDNN tensor; call "
          "config.disable_mkldnn()");
  using Convert =
      void (*)(const phi::DeviceContext&, const phi::DenseTensor&, int, phi::DenseTensor*);
  auto converted = std::make_shared<phi::DenseTensor>();
  kernel.GetVariadicKernelFn<Convert>()(*phi::DeviceContextPool::Instance().Get(phi::CPUPlace()),
                                        static_cast<const phi::DenseTensor&>(*tensor.impl()),
                                        static_cast<int>(phi::DataLayout::ANY), converted.get());
  return Tensor(converted);
}

// Returns a tensor's data, or null if the tensor is empty. Throws unless it is a dense CPU tensor
// of `dtype`. `role` names the tensor in error messages.
template <typename T>
const T* values(const Tensor& tensor, const char* role, DataType dtype = DataType::FLOAT32) {
  require(tensor.defined() && tensor.is_dense_tensor(), "sparse kernels need a dense ", role);
  require(tensor.dtype() == dtype, "sparse kernels need a ", dtype, " ", role, ", got ",
          tensor.dtype());
  if (tensor.numel() == 0) return nullptr;
  require(tensor.initialized(), "the ", role, " holds no values");
  require(tensor.is_cpu(), "sparse kernels run on the CPU, but the ", role, " is on ",
          tensor.place(), "; call paddle.set_device(\"cpu\") or config.disable_gpu()");
  return tensor.data<T>();
}

// The bias and a batch normalisation, as one scale and one shift for each output.
struct Affine {
  std::vector<float> scale, shift;

  Affine(int outputs, Optional<Tensor> bias, Optional<Tensor> mean, Optional<Tensor> variance,
         Optional<Tensor> gamma, Optional<Tensor> beta, float epsilon)
      : scale(outputs, 1), shift(outputs, 0) {
    const auto read = [outputs](Optional<Tensor> tensor, const char* role) -> const float* {
      if (!tensor) return nullptr;
      require(tensor->numel() == outputs, "the ", role, " needs ", outputs, " values, got shape ",
              tensor->shape());
      return values<float>(*tensor, role);
    };
    const float *b = read(bias, "bias"), *m = read(mean, "mean"), *v = read(variance, "variance");
    const float *g = read(gamma, "norm's weight"), *h = read(beta, "norm's bias");
    for (int i = 0; i < outputs; ++i) {
      scale[i] = (g ? g[i] : 1) / (v ? std::sqrt(v[i] + epsilon) : 1);
      shift[i] = ((b ? b[i] : 0) - (m ? m[i] : 0)) * scale[i] + (h ? h[i] : 0);
    }
  }
};

// Validates the arguments, and computes activation(norm(weight x + bias) + residual).
std::vector<Tensor> forward(const Tensor& given, const Tensor& packed, Optional<Tensor> bias,
                            Optional<Tensor> mean, Optional<Tensor> variance,
                            Optional<Tensor> gamma, Optional<Tensor> beta,
                            Optional<Tensor> residual, int inputs, int outputs,
                            const std::vector<int>& window, bool channels_last, float epsilon,
                            const std::string& activation) try {
  const Tensor x = plain(given), other = residual ? plain(*residual) : Tensor();
  const float* input = values<float>(x, "input");
  const PackedWeight weight(values<uint8_t>(packed, "packed weight", DataType::UINT8),
                            packed.numel());
  const Geometry geometry(x.shape(), inputs, outputs, window, channels_last);
  require(weight.groups * weight.channels == inputs && weight.groups * weight.rows == outputs &&
              weight.taps == geometry.down.kernel * geometry.across.kernel,
          "the packed weight belongs to a layer of another shape");
  const Affine affine(outputs, bias, mean, variance, gamma, beta, epsilon);
  const Activation function = activation_named(activation);
  const float* addend = residual ? values<float>(other, "residual") : nullptr;
  // Sizes that were unknown when the sum was fused may turn out to need broadcasting.
  const bool fused = !residual || other.shape() == geometry.output;

  Tensor y = paddle::experimental::empty(geometry.output, DataType::FLOAT32, phi::CPUPlace());
  if (y.numel() > 0) {
    // With one pixel in and out, both layouts are the same, and channels-last copies faster.
    const auto& [images, down, across, _] = geometry;
    const bool last = channels_last || (down.in * across.in == 1 && down.out * across.out == 1);
    compute({weight, images, down, across, last, input, affine.scale.data(), affine.shift.data(),
             fused ? addend : nullptr, fused ? function : Activation::kNone, y.data<float>()});
  }
  if (fused) return {y};
  const Tensor sum = paddle::experimental::add(y, other);
  y = paddle::experimental::empty_like(sum);
  if (y.numel() > 0) activate(function, sum.data<float>(), sum.numel(), y.data<float>());
  return {y};
} catch (const std::logic_error& error) {
  refuse(error.what());
} catch (const std::bad_alloc&) {
  PADDLE_THROW(phi::errors::ResourceExhausted("no memory for the sparse kernels' buffers"));
}

// Infers the operator's output shape.
std::vector<Shape> output_shape(Shape x, const Shape&, Optional<Shape>, Optional<Shape>,
                                Optional<Shape>, Optional<Shape>, Optional<Shape>, Optional<Shape>,
                                int inputs, int outputs, const std::vector<int>& window,
                                bool channels_last, float, const std::string&) {
  // The predictor calls this at every run, when oneDNN may have moved the channels to axis 1.
  if (channels_last && x.size() > 2 && x.back() != inputs && x.back() != kUnknown &&
      x[1] == inputs) {
    std::rotate(x.begin() + 1, x.begin() + 2, x.end());
  }
  return {Geometry(x, inputs, outputs, window, channels_last).output};
}

std::vector<DataType> output_dtype(DataType x, DataType, Optional<DataType>, Optional<DataType>,
                                   Optional<DataType>, Optional<DataType>, Optional<DataType>,
                                   Optional<DataType>) {
  require(x == DataType::FLOAT32, "sparse kernels need a float32 input, got ", x);
  return {x};
}

// Always throws. Without a backward operator, Paddle would silently stop the gradient here.
std::vector<Tensor> backward(const Tensor&, const Tensor&) {
  refuse(
      "a model from accelerate is for inference and has no backward pass; train the original "
      "model, and accelerate it again");
}

}  // namespace
}  // namespace sparse_layers

PD_BUILD_OP(sparse_layers_product)
    .Inputs({"X", "Packed", paddle::Optional("Bias"), paddle::Optional("Mean"),
             paddle::Optional("Variance"), paddle::Optional("Gamma"), paddle::Optional("Beta"),
             paddle::Optional("Residual")})
    .Attrs({"inputs: int", "outputs: int", "window: std::vector<int>", "channels_last: bool",
            "epsilon: float", "activation: std::string"})
    .Outputs({"Out"})
    .SetKernelFn(PD_KERNEL(sparse_layers::forward))
    .SetInferShapeFn(PD_INFER_SHAPE(sparse_layers::output_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(sparse_layers::output_dtype));

PD_BUILD_GRAD_OP(sparse_layers_product)
    .Inputs({"X", paddle::Grad("Out")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PD_KERNEL(sparse_layers::backward));
