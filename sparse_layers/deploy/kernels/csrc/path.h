// An instruction path: kernel.h, compiled for one width of vector.
#pragma once

// Include every header that the kernels use here, so that none gets a path's instruction set.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "product.h"

namespace sparse_layers {

constexpr int kCacheLine = 64;
constexpr int kTileTokens = 64;  // the most that any path puts in a tile

// A unit of work: a range of panels of one group, for one tile of tokens.
struct Task {
  int64_t group, first_panel, end_panel, first_token;
  int tokens;
};

// One thread's scratch buffers, and the results of its checks on the packed weight.
struct Worker {
  float* tile;  // [columns + kBlockReach][kTileTokens], so that no column can point outside
  float* sums;  // [kPanelRows][kTileTokens]
  uint64_t checksum;
  bool malformed;
};

// The kernel's entry points and sizes for one instruction set.
struct Path {
  const char* name;
  int width;        // floats in a vector
  int tile_tokens;  // tokens in a full tile; a multiple of `width`
  void (*run)(const Product&, const Task&, Worker&);
  void (*activate)(Activation, const float*, int64_t, float*);
};

extern const Path kPortablePath, kAvx2Path, kAvx512Path;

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
