// A packed weight times activations: a convolution, of which a Linear is the 1 x 1 case with the
// channels last. Neither this header nor the kernels depend on Paddle.
#pragma once

#include <cstdint>

#include "packed.h"

namespace sparse_layers {

// How a convolution moves along the height or the width.
struct Axis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, padding = 0;
};

enum class Activation { kNone, kRelu, kRelu6, kHardSwish, kSilu, kGelu, kGeluTanh };

// y = activation(scale * (weight x) + shift + residual). A token is one output pixel of one image.
struct Product {
  const PackedWeight& weight;
  int64_t images;
  Axis down, across;
  bool channels_last;
  const float* x;
  const float* scale;     // one for each output channel
  const float* shift;     // one for each output channel
  const float* residual;  // in the shape of y, or null
  Activation activation;
  float* y;

  int64_t pixels() const { return down.out * across.out; }
  int64_t tokens() const { return images * pixels(); }
  int64_t inputs() const { return weight.groups * weight.channels; }
  int64_t outputs() const { return weight.groups * weight.rows; }
};

// Fills y, on as many threads as OpenMP is set to. Throws std::invalid_argument if the weight
// turns out to be damaged.
void compute(const Product& product);

// Computes y = activation(x), after a residual add that could not be fused into the product.
void activate(Activation activation, const float* x, int64_t count, float* y);

}  // namespace sparse_layers
