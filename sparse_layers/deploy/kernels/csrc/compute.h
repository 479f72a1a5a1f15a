// What the kernels compute. Neither this header nor the kernels depend on Paddle. Each function
// uses as many threads as OpenMP is set to.
#pragma once

#include <cstdint>
#include <vector>

#include "grouped.h"
#include "packed.h"

namespace sparse_layers {

// How a window moves along the height or the width.
struct Axis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, dilation = 1, padding = 0;
};

enum class Activation { kNone, kRelu, kRelu6, kHardSwish, kSilu, kGelu, kGeluTanh, kSigmoid };

// y = activation(scale * sum + shift + residual) * after_scale + after_shift
struct Epilogue {
  const float *scale, *shift, *after_scale, *after_shift;  // one for each output channel
  const float* residual;                                   // in the shape of y, or null
  Activation activation;
  bool has_after = true;  // false promises after-scales of one and after-shifts of zero
};

// The floats from one channel's plane to the next, in channels-first images. They exceed a plane's
// size where the images are a band of rows of larger ones, or where planes are aligned.
struct Pitches {
  int64_t x, y, residual;

  static Pitches of_whole(Axis down, Axis across) {
    return {down.in * across.in, down.out * across.out, down.out * across.out};
  }
};

// How floats become bytes: byte = round(x * inverse) + zero, and x is about step * (byte - zero).
struct Quantizer {
  float step, inverse;
  int32_t zero;
};

// Whether the channels are last in x, and in y and the residual.
struct Layout {
  bool x_last, y_last;

  // With one pixel in and out, both layouts are the same, and channels-last copies faster.
  static Layout of_layer(bool channels_last, Axis down, Axis across) {
    const bool last = channels_last || (down.in * across.in == 1 && down.out * across.out == 1);
    return {last, last};
  }
};

// A packed weight times activations: a convolution, of which a Linear is the 1 x 1 case with the
// channels last. A token is one output pixel of one image.
struct Product {
  const PackedWeight& weight;
  GroupedCache& cache;  // which lives as long as the weight
  int64_t images;
  Axis down, across;
  Layout layout;
  const float* x;
  Epilogue epilogue;
  float* y;
  Pitches pitches = Pitches::of_whole(down, across);
  const Quantizer* quantizers = nullptr;  // from `measure`, if x is a band of larger images

  int64_t pixels() const { return down.out * across.out; }
  int64_t tokens() const { return images * pixels(); }
  int64_t inputs() const { return weight.groups * weight.channels; }
  int64_t outputs() const { return weight.groups * weight.rows; }
};

// Returns the Quantizer of each image and group, for an int8 weight that is not pointwise.
std::vector<Quantizer> measure(const Product& product);

// Fills y. Throws std::invalid_argument if the weight turns out to be damaged.
void compute(const Product& product);

// A window that slides over each channel of channels-first images on its own.
struct Filter {
  int64_t images, inputs, outputs;  // output channel i reads input i / (outputs / inputs)
  Axis down, across;
  const float* x;
  const float* weights;  // [outputs][taps], or null to take each window's maximum
  Epilogue epilogue;
  float* y;
  Pitches pitches = Pitches::of_whole(down, across);
};

void compute(const Filter& filter);

// An epilogue on its own, for x and y of the shape [outer][channels][inner].
struct Elementwise {
  int64_t outer, channels, inner;
  const float* x;
  Epilogue epilogue;
  float* y;
};

void compute(const Elementwise& elementwise);

// The mean of each row of x.
struct Means {
  int64_t rows, length;
  const float* x;
  float* y;
};

void compute(const Means& means);

// The softmax of each row of x.
struct Softmax {
  int64_t rows, length;
  const float* x;
  float* y;
};

void compute(const Softmax& softmax);

// Layer normalisation of each row of x.
struct LayerNorm {
  int64_t rows, length;
  const float *x, *gamma, *beta;
  float epsilon;
  float* y;
};

void compute(const LayerNorm& norm);

// A tensor of the shape [batch][heads][rows][columns], with any strides.
template <typename T>
struct Heads {
  T* data;
  int64_t batch, head, row, column;  // strides

  operator Heads<const T>() const { return {data, batch, head, row, column}; }
};

// y = softmax(scale * q k^T + mask) v. In q and y, the columns or the rows are contiguous.
struct Attention {
  int64_t batch, heads, queries, keys, key_size, value_size;
  Heads<const float> q, k, v, mask;  // the mask's data may be null
  float scale;
  Heads<float> y;
};

void compute(const Attention& attention);

}  // namespace sparse_layers
