// An instruction path: the kernels, compiled for one instruction set.
#pragma once

// Include every header that the kernels use here, so that none gets a path's instruction set.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "compute.h"

// Older compilers come with assemblers that lack these instructions.
#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 13)
#define SPARSE_LAYERS_HAS_AVX_VNNI
#endif

namespace sparse_layers {

constexpr int kTileTokens = 64;  // the most that any path puts in a tile
constexpr int kSlack = 16;       // floats around a scratch plane, for vectors that overhang it

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }
constexpr int64_t round_up(int64_t total, int64_t part) { return divide_up(total, part) * part; }

// The layout of one channel with its padding. Each row is split into one phase for each step of
// the stride, so that a kernel position reads consecutive values for consecutive outputs.
struct PaddedPlane {
  Axis down, across;
  int64_t phase_width, pitch, size;

  // `rows_at_once` output rows may be read, even if fewer are left.
  PaddedPlane(Axis down, Axis across, int rows_at_once = 1)
      : down(down),
        across(across),
        phase_width(divide_up(extent(across, across.out), across.stride)),
        pitch(phase_width * across.stride),
        size(pitch * extent(down, round_up(down.out, rows_at_once))) {}

  // Returns where a column lies in its row. Columns count from the start of the padding.
  int64_t place(int64_t column) const {
    return column % across.stride * phase_width + column / across.stride;
  }

  // Returns the offset of a kernel position from the start of its window.
  int64_t offset(int64_t tap) const {
    return tap / across.kernel * down.dilation * pitch +
           place(tap % across.kernel * across.dilation);
  }

 private:
  static int64_t extent(const Axis& a, int64_t outputs) {
    return std::max(a.padding + a.in, (outputs - 1) * a.stride + (a.kernel - 1) * a.dilation + 1);
  }
};

// The input of an int8 convolution that is not pointwise, quantised once for all its tiles.
struct QuantizedImages {
  PaddedPlane plane;
  const int64_t* tap_offsets;
  const Quantizer* quantizers;  // [images][groups]
  float* quads;                 // [images][groups][quads][plane.size], as 32-bit words
};

// Whether a product takes the kernel for one token, whose tile has a stride of 1.
inline bool is_single(const Product& p) {
  const bool is_contiguous = p.pitches.y == 1 && p.pitches.residual == 1;
  return p.tokens() == 1 && is_contiguous &&
         (p.weight.kind == Kind::kFloat32 ||
          (p.weight.taps == 1 && p.layout.x_last && p.layout.y_last));
}

// A unit of work: a range of panels of one group, for one tile of tokens.
struct Task {
  int64_t group, first_panel, end_panel, first_token;
  int tokens;
};

// One thread's scratch buffers, and the results of its checks on the packed weight.
struct Worker {
  float* tile;   // [columns + kBlockReach][kTileTokens], so that no column can point outside
  float* sums;   // [kPanelRows][kTileTokens]
  float* spare;  // for an int8 pointwise layer: [channels + 64][kTileTokens]
  const QuantizedImages* images;  // for any other int8 layer
  const GroupedWeight* grouped;   // for int8, unless there is a single token
  uint64_t checksum;
  bool malformed;
};

// The product with one kind of packed weight, on one instruction set.
struct ProductKernel {
  int width;        // tokens in a vector
  int tile_tokens;  // tokens in a full tile; a multiple of `width`
  void (*run)(const Product&, const Task&, Worker&);
};

struct Int8Kernels {
  ProductKernel product;
  Grouping grouping;
  // Both take the index of an image and group.
  Quantizer (*measure)(const Product&, int64_t part);
  void (*quantize)(const Product&, const QuantizedImages&, int64_t part, int64_t quad,
                   float* spare);
};

// The scratch memory of `Float32Kernels::filter`, for a batch of planes that fits the cache.
struct FilterBuffers {
  static constexpr int kRows = 4;  // computed at once
  PaddedPlane plane;
  const int64_t* tap_offsets;
  int64_t batch;
  float* padded;  // [batch][plane.size], and slack
  float* sums;    // [pixels], and slack
};

// Each kernel but the product takes a range of planes, rows or tiles.
struct Float32Kernels {
  ProductKernel product;
  void (*filter)(const Filter&, int64_t first, int64_t end, const FilterBuffers&);
  void (*elementwise)(const Elementwise&, int64_t first, int64_t end);
  void (*means)(const Means&, int64_t first, int64_t end);
  void (*softmax)(const Softmax&, int64_t first, int64_t end);
  void (*layer_norm)(const LayerNorm&, int64_t first, int64_t end);
  void (*attention)(const Attention&, int64_t first, int64_t end, float* scratch);
};

extern const Float32Kernels kPortableFloat32, kAvx2Float32, kAvx512Float32;
extern const Int8Kernels kPortableInt8, kAvx2Int8, kAvxVnniInt8, kAvx512Int8, kVnniInt8;

struct Path {
  const char* name;
  const Float32Kernels& float32;
  const Int8Kernels& int8;
};

// Returns the path that SPARSE_LAYERS_ISA names, or else the best that this processor supports.
const Path& chosen_path();

}  // namespace sparse_layers

#define SPARSE_LAYERS_PRAGMA(words) _Pragma(#words)
#ifdef __clang__
#define SPARSE_LAYERS_BEGIN_TARGET(features) \
  SPARSE_LAYERS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPARSE_LAYERS_END_TARGET SPARSE_LAYERS_PRAGMA(clang attribute pop)
#else
#define SPARSE_LAYERS_BEGIN_TARGET(features) \
  SPARSE_LAYERS_PRAGMA(GCC push_options) SPARSE_LAYERS_PRAGMA(GCC target(features))
#define SPARSE_LAYERS_END_TARGET SPARSE_LAYERS_PRAGMA(GCC pop_options)
#endif
