// Divides each computation among threads, and gives them their scratch memory.
#include "compute.h"

#include <memory>
#include <stdexcept>
#include <vector>

#include "path.h"
#include "threads.h"

namespace sparse_layers {
namespace {

// Returns a buffer of `floats` floats, aligned to a cache line. The calling thread reuses it
// between calls, because allocating new pages costs more than a small product.
float* scratch(int64_t floats) {
  thread_local std::vector<float> memory;
  const size_t size = floats + kLineFloats;
  if (memory.size() < size) memory = std::vector<float>(size);
  void* start = memory.data();
  size_t room = size * sizeof(float);
  return static_cast<float*>(std::align(kCacheLine, floats * sizeof(float), start, room));
}

std::vector<int64_t> tap_offsets(const PaddedPlane& plane) {
  std::vector<int64_t> offsets(plane.down.kernel * plane.across.kernel);
  for (size_t tap = 0; tap < offsets.size(); ++tap) offsets[tap] = plane.offset(tap);
  return offsets;
}

// A product's division into tiles of tokens and panels of rows, and of those among threads.
class Tiling {
 public:
  Tiling(const Product& p, const ProductKernel& kernel) : p_(p), kernel_(kernel) {
    const PackedWeight& weight = p.weight;
    vectors_ = divide_up(p.tokens(), kernel.width), panels_ = weight.panels_per_group();
    threads = threads_for(vectors_ * (weight.bytes + weight.groups * weight.columns() * 4));
    // Tiles are as wide as possible, unless that would leave threads idle.
    tiles_ = std::clamp(divide_up(threads, weight.groups * panels_),
                        divide_up(p.tokens(), kernel.tile_tokens), vectors_);
    threads = std::min(threads, units());
    const int64_t stride = is_single(p) ? 1 : divide_up(vectors_, tiles_) * kernel.width;
    tile_floats_ = round_up((weight.columns() + kBlockReach) * stride, kLineFloats);
    const bool has_spare = weight.kind == Kind::kInt8 && weight.taps == 1;
    worker_floats_ = tile_floats_ + (kPanelRows + has_spare * (weight.channels + 64)) * kTileTokens;
  }

  int64_t threads;
  int64_t scratch_floats() const { return threads * worker_floats_; }

  // Runs every task, and throws if the weight is damaged.
  void run(float* memory, const QuantizedImages* images, const GroupedWeight* grouped) const {
    std::vector<Worker> workers(threads);
    share(units(), threads, [&](int64_t thread, int64_t unit, int64_t end) {
      float *tile = memory + thread * worker_floats_, *sums = tile + tile_floats_;
      Worker worker = {tile, sums, sums + kPanelRows * kTileTokens, images, grouped, 0, false};
      while (unit < end) {
        const int64_t panel = unit % panels_, count = std::min(panels_ - panel, end - unit);
        const int64_t tile = unit / panels_ % tiles_, group = unit / panels_ / tiles_;
        const int64_t first = first_token(tile);
        const int tokens = std::min(first_token(tile + 1), p_.tokens()) - first;
        kernel_.run(p_, {group, panel, panel + count, first, tokens}, worker);
        unit += count;
      }
      workers[thread] = worker;
    });
    uint64_t checksum = 0;
    for (const Worker& worker : workers) {
      if (worker.malformed) throw_out_of_bounds();
      checksum += worker.checksum;
    }
    if (!grouped) p_.weight.check(checksum);  // a grouped weight was checked as it was made
  }

 private:
  int64_t units() const { return p_.weight.groups * tiles_ * panels_; }
  int64_t first_token(int64_t tile) const { return vectors_ * tile / tiles_ * kernel_.width; }

  const Product& p_;
  const ProductKernel& kernel_;
  int64_t vectors_, panels_, tiles_, tile_floats_, worker_floats_;
};

void compute_int8(Product p, const Int8Kernels& kernels) {
  const PackedWeight& weight = p.weight;
  std::vector<float> scale(p.outputs());
  for (size_t i = 0; i < scale.size(); ++i) scale[i] = p.epilogue.scale[i] * weight.scales[i];
  p.epilogue.scale = scale.data();
  const Tiling tiling(p, kernels.product);
  const auto grouped = is_single(p) ? nullptr : p.cache.of(weight, kernels.grouping);
  if (weight.taps == 1) return tiling.run(scratch(tiling.scratch_floats()), nullptr, grouped.get());

  // Windows overlap, so each image is quantised once, with one scale for each group.
  const PaddedPlane plane(p.down, p.across);
  const int64_t parts = p.images * weight.groups, quads = weight.quads();
  const int64_t spare = round_up(p.down.in * p.across.in + kSlack, kLineFloats);
  const int64_t reused = std::max(tiling.scratch_floats(), tiling.threads * spare);
  float* memory = scratch(reused + parts * quads * plane.size + 2 * kSlack);
  const std::vector<int64_t> offsets = tap_offsets(plane);
  const std::vector<Quantizer> own = p.quantizers ? std::vector<Quantizer>() : measure(p);
  const QuantizedImages images = {plane, offsets.data(), p.quantizers ? p.quantizers : own.data(),
                                  memory + reused + kSlack};
  share(parts * quads, tiling.threads, [&](int64_t thread, int64_t i, int64_t end) {
    for (; i < end; ++i) kernels.quantize(p, images, i / quads, i % quads, memory + thread * spare);
  });
  tiling.run(memory, &images, grouped.get());
}

}  // namespace

std::vector<Quantizer> measure(const Product& p) {
  const auto kernel = chosen_path().int8.measure;
  const int64_t parts = p.images * p.weight.groups;
  const int64_t threads = threads_for(p.images * p.inputs() * p.down.in * p.across.in);
  std::vector<Quantizer> quantizers(parts);
  share(parts, std::min(threads, parts), [&](int64_t, int64_t part, int64_t end) {
    for (; part < end; ++part) quantizers[part] = kernel(p, part);
  });
  return quantizers;
}

void compute(const Product& p) {
  const Path& path = chosen_path();
  if (p.tokens() == 0) return;
  if (p.weight.kind == Kind::kInt8) return compute_int8(p, path.int8);
  if (p.weight.kind == Kind::kFloat32) {
    const Tiling tiling(p, path.float32.product);
    return tiling.run(scratch(tiling.scratch_floats()), nullptr, nullptr);
  }
  if (p.layout.x_last && p.down.in * p.across.in * p.pixels() > 1) {
    throw std::invalid_argument("the depthwise kernel needs its channels first");
  }
  compute(Filter{p.images, p.inputs(), p.outputs(), p.down, p.across, p.x, p.weight.filters,
                 p.epilogue, p.y, p.pitches});
}

void compute(const Filter& f) {
  constexpr int64_t kBatchFloats = 4096;
  const auto kernel = chosen_path().float32.filter;
  const PaddedPlane plane(f.down, f.across, FilterBuffers::kRows);
  const std::vector<int64_t> offsets = tap_offsets(plane);
  const int64_t planes = f.images * f.outputs, batch = divide_up(kBatchFloats, plane.size);
  const int64_t padded = round_up(batch * plane.size + kSlack, kLineFloats);
  const int64_t rows = f.down.out + FilterBuffers::kRows;
  const int64_t own = padded + round_up(rows * f.across.out + kSlack, kLineFloats);
  const int64_t threads = threads_for(planes * plane.size * 4);
  float* memory = scratch(threads * own);
  share(planes, threads, [&](int64_t thread, int64_t first, int64_t end) {
    float* start = memory + thread * own;
    kernel(f, first, end, {plane, offsets.data(), batch, start, start + padded});
  });
}

void compute(const Elementwise& e) {
  const auto kernel = chosen_path().float32.elementwise;
  share(e.outer * (e.inner == 1 ? 1 : e.channels), threads_for(e.outer * e.channels * e.inner * 2),
        [&](int64_t, int64_t first, int64_t end) { kernel(e, first, end); });
}

void compute(const Means& m) {
  const auto kernel = chosen_path().float32.means;
  share(m.rows, threads_for(m.rows * m.length),
        [&](int64_t, int64_t first, int64_t end) { kernel(m, first, end); });
}

void compute(const Softmax& s) {
  const auto kernel = chosen_path().float32.softmax;
  share(s.rows, threads_for(s.rows * s.length * 4),
        [&](int64_t, int64_t first, int64_t end) { kernel(s, first, end); });
}

void compute(const LayerNorm& n) {
  const auto kernel = chosen_path().float32.layer_norm;
  share(n.rows, threads_for(n.rows * n.length * 4),
        [&](int64_t, int64_t first, int64_t end) { kernel(n, first, end); });
}

void compute(const Attention& a) {
  const auto kernel = chosen_path().float32.attention;
  const int64_t tiles = a.batch * a.heads * divide_up(a.queries, kTileTokens);
  const int64_t own = (2 * a.keys + a.key_size + a.value_size + 2 * kLanes) * kTileTokens +
                      round_up(a.keys * (a.value_size + 4), kLineFloats);
  const int64_t threads = threads_for(tiles * a.keys * (a.key_size + a.value_size) * 4);
  float* memory = scratch(threads * own);
  share(tiles, threads, [&](int64_t thread, int64_t first, int64_t end) {
    kernel(a, first, end, memory + thread * own);
  });
}

}  // namespace sparse_layers
