// Layers that run one after another, with the values between them in memory of the chain's own.
// Neighbouring layers form a stage, which runs piece by piece so that its values stay in the cache.
// The outputs are those that the layers give one by one, in int8 to the last bit.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include "caches.h"
#include "compute.h"

namespace sparse_layers {

// One layer of a chain. It reads and writes the chain's values by their indices.
struct Link {
  enum Kind { kProduct, kMaxPool, kLayerNorm, kAttention };
  static constexpr int kNone = -1;

  Kind kind;
  int source = kNone, output = kNone, residual = kNone;
  int keys = kNone, values = kNone;  // of attention, whose source holds the queries
  Axis down = {}, across = {};
  Epilogue epilogue = {};  // without the residual
  const PackedWeight* weight = nullptr;
  GroupedCache* cache = nullptr;
  LayerNorm norm = {};       // without its rows, x and y
  Attention attention = {};  // without q, k, v and y

  bool is_product() const { return weight && weight->kind != sparse_layers::Kind::kDepthwise; }

  // Calls `job` once with each value that the link reads.
  template <typename Job>
  void for_each_input(Job job) const {
    const int all[] = {source, residual, keys, values};
    for (const int* at = all; at != std::end(all); ++at) {
      if (*at != kNone && std::find(all, at, *at) == at) job(*at);
    }
  }
};

// Channels-first images, or tokens, which count as images of one pixel.
struct Chain {
  struct Value {
    int64_t channels, height, width;
    float* given;  // null for a value between two links
  };

  bool is_tokens;
  int64_t images;
  std::vector<Value> values;
  std::vector<Link> links;
  int64_t cache_bytes = cache_size(2);
};

// Rows of an image, or images of a batch.
struct Span {
  int64_t first = 0, end = 0;

  int64_t size() const { return end - first; }
};

// Links that run together. A piece is a band of rows of one image, or some whole images.
struct Stage {
  int first, end;  // of its links
  bool is_banded = false;
  int64_t length = 1;   // the rows of its last output, or the images
  int64_t granule = 1;  // of a piece's length
  int64_t pieces = 1;   // in that length

  Span piece(int64_t index) const {
    const int64_t granules = (length + granule - 1) / granule;
    return {granules * index / pieces * granule,
            std::min(length, granules * (index + 1) / pieces * granule)};
  }
};

// What the planning and the running of a chain both ask about it.
class ChainGraph {
 public:
  explicit ChainGraph(const Chain& chain);

  const Chain& chain;
  std::vector<int> writer, last_reader;  // of each value: a link, or -1

  // Whether a value lives within one piece of a stage.
  bool is_local(int value, const Stage& stage) const {
    return !chain.values[value].given && writer[value] >= stage.first &&
           last_reader[value] < stage.end;
  }

  // Whether a value of tokens is stored as one channels-first image, since it only passes between
  // products and attention. Those then need not transpose their tiles.
  std::vector<bool> is_turned;

  // Returns the rows that each link of a stage must compute for a band of its last output.
  void rows_for(const Stage& stage, Span band, Span* rows) const;
};

constexpr int kLongestStage = 8;

// Returns the rows of its input that some rows of a window's output need.
inline Span reach_of(const Axis& down, Span rows) {
  const int64_t last = (rows.end - 1) * down.stride + (down.kernel - 1) * down.dilation;
  return {std::max<int64_t>(0, rows.first * down.stride - down.padding),
          std::min(down.in, last + 1 - down.padding)};
}

// Whether a link quantises each image as a whole, and so needs all of it before it starts.
inline bool measures_images(const Link& link) {
  return link.weight && link.weight->kind == Kind::kInt8 && link.weight->taps > 1;
}

// Returns the stages that a rough model of time finds fastest.
std::vector<Stage> plan_stages(const ChainGraph& graph, int64_t threads);

class Arena;

// A chain's stages, and the place of each value between them.
class ChainRun {
 public:
  explicit ChainRun(const Chain& chain);

  int64_t floats() const { return floats_; }

  // Fills the given outputs. `memory` has `floats()` floats, and is aligned to a cache line.
  void run(float* memory) const;

 private:
  struct Place {
    int64_t offset, pitch;
  };
  struct View;

  Place place(int value, int64_t images, int64_t rows, Arena& arena) const;
  void place_whole(const Stage& stage, Arena& arena);
  int64_t place_local(const Stage& stage);
  void run_piece(const Stage& stage, int64_t index, float* memory, float* own,
                 const std::vector<Quantizer>* quantizers) const;

  ChainGraph graph_;
  int64_t threads_, floats_ = 0;
  std::vector<Stage> stages_;
  std::vector<Place> places_;         // of each value; a local one's counts from its thread's part
  std::vector<Span> threads_memory_;  // of each stage
};

}  // namespace sparse_layers
