// The operators that multiply by a packed weight. A part of operator.cc.

// Opens a packed weight, and checks that it belongs to a layer of these sizes.
PackedWeight weight_for(const Tensor& packed, int inputs, int outputs, const Geometry& geometry) {
  const PackedWeight weight(values<uint8_t>(packed, "packed weight", DataType::UINT8),
                            packed.numel());
  require(weight.groups * weight.channels == inputs && weight.groups * weight.rows == outputs &&
              weight.taps == geometry.down.kernel * geometry.across.kernel,
          "the packed weight belongs to a layer of another shape");
  return weight;
}

// Validates the arguments, and applies `steps` to the product of a packed weight and x.
Tensor product(const Tensor& given, const Tensor& packed, int inputs, int outputs,
               const std::vector<int>& window, bool channels_last, const Steps& steps) {
  const Tensor x = plain(given);
  const float* input = values<float>(x, "input");
  const Geometry geometry(x.shape(), inputs, outputs, window, channels_last);
  const auto& [images, down, across, shape] = geometry;
  const PackedWeight weight = weight_for(packed, inputs, outputs, geometry);
  const std::shared_ptr<GroupedCache> cache = cache_for(packed);
  const Layout layout = Layout::of_layer(channels_last, down, across);
  Tensor y = new_tensor(shape);
  Epilogue epilogue = steps.epilogue();
  if (!steps.residual.defined() || steps.residual.shape() == shape) {
    if (y.numel() > 0)
      compute({weight, *cache, images, down, across, layout, input, epilogue, y.data<float>()});
    return y;
  }

  // Sizes that were unknown when the sum was fused have turned out to need broadcasting.
  const Steps none(outputs);
  Epilogue before = none.epilogue();
  std::swap(before.scale, epilogue.scale), std::swap(before.shift, epilogue.shift);
  if (y.numel() > 0)
    compute({weight, *cache, images, down, across, layout, input, before, y.data<float>()});
  y = paddle::experimental::add(y, steps.residual);
  const Shape sum = y.shape();
  require(sum.size() == shape.size() && sum[channels_last ? sum.size() - 1 : 1] == outputs,
          "a residual of shape ", steps.residual.shape(), " does not fit an output of shape ",
          shape);
  if (y.numel() == 0) return y;
  const int64_t inner = channels_last ? 1 : sum[2] * sum[3];
  epilogue.residual = nullptr;
  compute(Elementwise{y.numel() / outputs / inner, outputs, inner, y.data<float>(), epilogue,
                      y.data<float>()});
  return y;
}

std::vector<Shape> product_shape(Shape x, int inputs, int outputs, const std::vector<int>& window,
                                 bool channels_last) {
  // The predictor calls this at every run, when oneDNN may have moved the channels to axis 1.
  if (channels_last && x.size() > 2 && x.back() != inputs && x.back() != kUnknown &&
      x[1] == inputs) {
    std::rotate(x.begin() + 1, x.begin() + 2, x.end());
  }
  return inferred(x.size(),
                  [&] { return Geometry(x, inputs, outputs, window, channels_last).output; });
}

// The first operand is the packed weight, and the others belong to the steps.
std::vector<Tensor> layer(const Tensor& x, const std::vector<Tensor>& operands, int inputs,
                          int outputs, const std::vector<int>& window, bool channels_last,
                          const std::string& steps, const std::vector<float>& numbers) {
  return guarded([&] {
    Arguments arguments(operands, numbers);
    const Tensor& packed = arguments.tensor();
    Steps folded(outputs);
    folded.parse(steps, arguments);
    return product(x, packed, inputs, outputs, window, channels_last, folded);
  });
}

std::vector<Shape> layer_shape(const Shape& x, const std::vector<Shape>&, int inputs, int outputs,
                               const std::vector<int>& window, bool channels_last,
                               const std::string&, const std::vector<float>&) {
  return product_shape(x, inputs, outputs, window, channels_last);
}

// Computes activation(norm(weight x + bias) + residual), for programs from earlier releases.
std::vector<Tensor> fixed_layer(const Tensor& x, const Tensor& packed, Optional<Tensor> bias,
                                Optional<Tensor> mean, Optional<Tensor> variance,
                                Optional<Tensor> gamma, Optional<Tensor> beta,
                                Optional<Tensor> residual, int inputs, int outputs,
                                const std::vector<int>& window, bool channels_last, float epsilon,
                                const std::string& activation) {
  return guarded([&] {
    Steps steps(outputs);
    if (bias) steps.add(*bias);
    if (mean && variance) steps.standardize(*mean, *variance, epsilon);
    if (gamma) steps.multiply(*gamma);
    if (beta) steps.add(*beta);
    if (residual) steps.add_residual(*residual);
    steps.activate(activation);
    return product(x, packed, inputs, outputs, window, channels_last, steps);
  });
}

std::vector<Shape> fixed_layer_shape(const Shape& x, const Shape&, Optional<Shape>, Optional<Shape>,
                                     Optional<Shape>, Optional<Shape>, Optional<Shape>,
                                     Optional<Shape>, int inputs, int outputs,
                                     const std::vector<int>& window, bool channels_last, float,
                                     const std::string&) {
  return product_shape(x, inputs, outputs, window, channels_last);
}
