// Multiplies a panel by a tile of tokens, vectorised over the tokens. A weight is loaded once and
// multiplied by kVectors vectors of the tile, whose block of rows stays in the first-level cache.
// A part of float32.h.

// The sums of a few rows of a slice, while they are in registers.
template <int kVectors>
struct Rows {
  // A narrow tile takes several rows at once, to hide the latency of a multiply-add.
  static constexpr int kFit = kAccumulators / kVectors, kStride = kVectors * kWidth;
  static constexpr int kCount = kFit >= 8 ? 8 : kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  Floats sum[kCount][kVectors];

  SPARSE_LAYERS_INLINE void add(int row, const float* values, const float* block, size_t column) {
    const Floats value = splat_one_of<kCount>(values, row);
    const float* x = pinned(block + column * kStride);
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kVectors; ++v) sum[row][v] += value * load(x + v * kWidth);
  }

  SPARSE_LAYERS_INLINE void add(const Step& step, size_t lane, const float*& block) {
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) add(r, step.values + lane, block, step.columns[lane + r]);
  }

  SPARSE_LAYERS_INLINE void add(const Window& window, size_t lane, const float*& block) {
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < Window::kWeights; ++i) {
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kCount; ++r) {
        add(r, window.values[i] + lane, block, window.columns[lane + r] >> 4 * i & 15);
      }
    }
    block = pinned(block + Window::kColumns * kStride);
  }

  // Adds the products of kCount rows of a slice, from row `lane` on, to `sums`.
  template <typename Part>
  SPARSE_LAYERS_INLINE void multiply(const Slice& slice, size_t lane, const float* block,
                                     float* sums) {
    float* homes[kCount];
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) {
      homes[r] = pinned(sums + size_t{slice.rows[lane + r]} * kStride);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) sum[r][v] = load(homes[r] + v * kWidth);
    }
    const Part *part = slice.parts<Part>(), *end = part + slice.count;
    do add(*part, lane, block);
    while (++part != end);
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) {
      float* home = pinned(homes[r]);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) store(home + v * kWidth, sum[r][v]);
    }
  }
};

// Multiplies one slice by the tile, and adds the products to `sums`.
template <int kVectors, typename Part>
SPARSE_LAYERS_INLINE void multiply_slice(const Slice& slice, const float* tile, float* sums) {
  const float* block = pinned(tile + size_t{slice.first_column} * Rows<kVectors>::kStride);
  const char* next = reinterpret_cast<const char*>(&slice) + slice.bytes();
  const int64_t share = slice.bytes() / kLanes * Rows<kVectors>::kCount;
  for (size_t lane = 0, lanes = slice.lanes; lane < lanes; lane += Rows<kVectors>::kCount) {
    // The first row of a slice reads all of its cache lines, so prefetch the next slice.
    for (int64_t at = 0; at < share; at += kCacheLine) __builtin_prefetch(next + at);
    next += share;
    Rows<kVectors>().template multiply<Part>(slice, lane, block, sums);
  }
}

// Multiplies a panel by the worker's tile, which is `vectors` wide, and adds to the worker's sums.
// With `checks`, also adds the panel's bytes to the worker's checksum.
template <int kVectors = kTileVectors>
void multiply_tile(int vectors, Panel panel, int64_t columns, bool checks, Worker& worker) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return multiply_tile<kVectors - 1>(vectors, panel, columns, checks, worker);
    }
  }
  Checksum checksum;
  while (const Slice* slice = panel.take(columns)) {
    if (slice->windowed) {
      multiply_slice<kVectors, Window>(*slice, worker.tile, worker.sums);
    } else {
      multiply_slice<kVectors, Step>(*slice, worker.tile, worker.sums);
    }
    if (checks) checksum.add(slice, slice->bytes());
  }
  worker.checksum += checksum.total();
  worker.malformed |= !panel.finished();
}
