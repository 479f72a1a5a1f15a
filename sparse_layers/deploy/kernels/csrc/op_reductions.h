// The operators for pooling, gating, softmax and layer normalisation.
// A part of operator.cc.

// With an empty window, each channel's whole plane is averaged.
Shape pooled(const Shape& x, const std::vector<int>& window) {
  require(x.size() == 4, "pooling needs an input with four axes, got shape ", x);
  if (window.empty()) return {x[0], x[1], 1, 1};
  return Geometry(x, x[1], x[1], window, false).output;
}

std::vector<Shape> pool_shape(const Shape& x, const std::vector<int>& window) {
  return inferred(4, [&] { return pooled(x, window); });
}

// Takes the maximum of each window of channels-first images, or else the mean of each plane.
std::vector<Tensor> pool(const Tensor& given, const std::vector<int>& window) {
  return guarded([&] {
    const Tensor x = plain(given);
    const float* input = values<float>(x, "input");
    const Shape shape = x.shape();
    Tensor y = new_tensor(pooled(shape, window));
    if (y.numel() == 0) return y;
    if (window.empty()) {
      compute(Means{y.numel(), shape[2] * shape[3], input, y.data<float>()});
    } else {
      const Geometry geometry(shape, shape[1], shape[1], window, false);
      compute(Filter{shape[0], shape[1], shape[1], geometry.down, geometry.across, input, nullptr,
                     Steps(shape[1]).epilogue(), y.data<float>()});
    }
    return y;
  });
}

// Takes the mean of each window of channels-first images. Padding counts as zeros.
std::vector<Tensor> average_pool(const Tensor& given, const std::vector<int>& window) {
  return guarded([&] {
    const Tensor x = plain(given);
    const float* input = values<float>(x, "input");
    const Shape shape = x.shape();
    require(!window.empty(), "average pooling needs a window");
    Tensor y = new_tensor(pooled(shape, window));
    if (y.numel() == 0) return y;
    const Geometry geometry(shape, shape[1], shape[1], window, false);
    const int64_t taps = geometry.down.kernel * geometry.across.kernel;
    // As in Paddle, a window that is larger than the padded image shrinks to it.
    const int64_t area = std::min<int64_t>(window[0], shape[2] + window[3] + window[4]) *
                         std::min<int64_t>(window[5], shape[3] + window[8] + window[9]);
    const std::vector<float> weights(shape[1] * taps, 1.f / area);
    compute(Filter{shape[0], shape[1], shape[1], geometry.down, geometry.across, input,
                   weights.data(), Steps(shape[1]).epilogue(), y.data<float>()});
    return y;
  });
}

std::vector<Shape> gate_shape(const Shape& x, const Shape&) { return {x}; }

// Multiplies each plane of channels-first images by a factor of its own.
std::vector<Tensor> gate(const Tensor& given, const Tensor& factors) {
  return guarded([&] {
    const Tensor x = plain(given);
    const Shape shape = x.shape();
    require(shape.size() == 4 && factors.shape() == Shape{shape[0], shape[1], 1, 1},
            "a gate of shape ", factors.shape(), " does not fit an input of shape ", shape);
    Tensor y = new_tensor(shape);
    if (y.numel() == 0) return y;
    Steps steps(factors.numel());
    steps.multiply(factors);
    compute(Elementwise{1, factors.numel(), shape[2] * shape[3], values<float>(x, "input"),
                        steps.epilogue(), y.data<float>()});
    return y;
  });
}

std::vector<Shape> softmax_shape(const Shape& x) { return {x}; }

// Takes the softmax along the last axis.
std::vector<Tensor> softmax(const Tensor& given) {
  return guarded([&] {
    const Tensor x = plain(given);
    const Shape shape = x.shape();
    require(!shape.empty(), "softmax needs an input with an axis");
    Tensor y = new_tensor(shape);
    if (y.numel() == 0) return y;
    compute(Softmax{y.numel() / shape.back(), shape.back(), values<float>(x, "input"),
                    y.data<float>()});
    return y;
  });
}

std::vector<Shape> layer_norm_shape(const Shape& x, const Shape&, const Shape&, float) {
  return {x};
}

// Normalises along the last axis.
Tensor normalized(const Tensor& given, const Factor& gamma, const Factor& beta, float epsilon) {
  const Tensor x = plain(given);
  const Shape shape = x.shape();
  const int64_t length = gamma.count;
  require(!shape.empty() && shape.back() == length && beta.count == length,
          "this layer norm needs ", length, " inputs along the last axis, got shape ", shape);
  Tensor y = new_tensor(shape);
  if (y.numel() == 0) return y;
  compute(LayerNorm{y.numel() / length, length, values<float>(x, "input"), gamma.data, beta.data,
                    epsilon, y.data<float>()});
  return y;
}

std::vector<Tensor> layer_norm(const Tensor& x, const Tensor& gamma, const Tensor& beta,
                               float epsilon) {
  return guarded([&] { return normalized(x, gamma, beta, epsilon); });
}
