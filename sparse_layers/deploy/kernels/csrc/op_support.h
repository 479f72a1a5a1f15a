// What the Paddle operators share: errors, tensors and shapes. A part of operator.cc.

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
    // Paddle rounds towards zero, so one window may overhang by less than the stride.
    require(padded + (size > 0 ? axis.stride : 1) > reach, "a kernel that spans ", reach,
            " does not fit an input of ", padded, " with its padding");
    axis.out = (padded - reach) / axis.stride + 1;
    return axis;
  }
};

// Returns a tensor to fill in. Only Paddle can make one: its size depends on Paddle's build flags.
std::shared_ptr<phi::DenseTensor> blank_tensor() {
  const Tensor made = paddle::experimental::empty({0}, DataType::FLOAT32, phi::CPUPlace());
  return std::static_pointer_cast<phi::DenseTensor>(made.impl());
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
  const auto converted = blank_tensor();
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

// Returns the one output that `job` computes, and turns the kernels' exceptions into Paddle's.
template <typename Job>
std::vector<Tensor> guarded(Job job) try {
  return {job()};
} catch (const std::logic_error& error) {
  refuse(error.what());
} catch (const std::bad_alloc&) {
  PADDLE_THROW(phi::errors::ResourceExhausted("no memory for the sparse kernels' buffers"));
}

// Returns the shape that `infer` gives, or unknown sizes if it refuses the inputs. An exception
// while Paddle 3 builds a program aborts the process, so the error waits until the operator runs.
template <typename Infer>
std::vector<Shape> inferred(size_t axes, Infer infer) try {
  return {infer()};
} catch (const std::exception&) {
  return {Shape(axes, kUnknown)};
}

// Always throws. Without a backward operator, Paddle would silently stop the gradient.
std::vector<Tensor> backward(const Tensor&, const Tensor&) {
  refuse(
      "a model from accelerate is for inference and has no backward pass; train the original "
      "model, and accelerate it again");
}
