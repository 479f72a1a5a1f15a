// Multiplies an int8 panel by a tile of tokens, or by a single token. A part of int8.h.

// Multiplies a few rows of a slice by kVectors vectors of tokens, with their sums in registers.
template <int kVectors>
struct QuadRows {
  static constexpr int kFit = (kAccumulators - 4) / kVectors, kStride = kVectors * kWidth;
  static constexpr int kCount = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  Bits sum[kCount][kVectors];

  // Each kept quad needs loads of its own.
  SPARSE_LAYERS_INLINE void add(const QuadStep& step, size_t lane, const float*& block) {
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const Bits weights = (Bits)splat_one_of<kCount>(step.values + lane, r);
      const float* x = pinned(block + size_t{step.columns[lane + r]} * kStride);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sum[r][v] = dot(sum[r][v], load<Bits>(x + v * kWidth), weights);
    }
  }

  // Dense rows share their loads.
  SPARSE_LAYERS_INLINE void add(const DenseStep& step, size_t lane, const float*& block) {
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) {
      const Bits weights = Bits{} + static_cast<uint32_t>(step.values[lane + r]);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = dot(sum[r][v], load<Bits>(block + v * kWidth), weights);
      }
    }
    block += kStride;
  }

  // Multiplies kCount rows from row `lane` on. Their earlier sums are in `sums`, by row. The new
  // ones go there too, or by lane to `staged` if that is not null.
  template <typename Part>
  SPARSE_LAYERS_INLINE void multiply(const QuadSlice& slice, size_t lane, const float* block,
                                     float* sums, float* staged) {
    const auto home = [&](int r) { return pinned(sums + size_t{slice.rows[lane + r]} * kStride); };
    if (slice.is_first) {
      SPARSE_LAYERS_UNROLL
      for (int i = 0; i < kCount * kVectors; ++i) sum[i / kVectors][i % kVectors] = Bits{};
    } else {
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kCount; ++r) {
        const float* from = home(r);
        SPARSE_LAYERS_UNROLL
        for (int v = 0; v < kVectors; ++v) sum[r][v] = load<Bits>(from + v * kWidth);
      }
    }
    const Part *part = slice.parts<Part>(), *end = part + slice.counts[lane / 4];
    for (; part != end; ++part) add(*part, lane, block);
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kCount; ++r) {
      float* to = staged ? pinned(staged + (lane + r) * kStride) : home(r);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) store(to + v * kWidth, (Floats)sum[r][v]);
    }
  }
};

// Multiplies a panel by the worker's tile. Channels-first outputs are written as soon as their rows
// are complete, while the sums are in the first-level cache. Others stay in the worker's sums.
template <int kVectors>
void multiply_quad_tile(const Product& p, const Task& task, Panel panel, const Sums& all,
                        const QuantizedTokens& tokens, Finisher<QuantizedTokens> finish,
                        Worker& worker) {
  using Rows = QuadRows<kVectors>;
  alignas(kCacheLine) float staged[kLanes * Rows::kStride];
  const int64_t columns = p.weight.columns(), pixels = p.pixels();
  const int64_t corner =
      (task.first_token / pixels * p.outputs() + all.channel) * pixels + task.first_token % pixels;
  const float *y = p.y + corner, *residual = p.epilogue.residual;
  float* sums = worker.sums;
  Checksum checksum;
  while (const QuadSlice* slice = panel.take<QuadSlice>(columns)) {
    const float* block = pinned(worker.tile + size_t{slice->first_column} * Rows::kStride);
    const bool finishes = slice->is_last && !p.channels_last;
    const char* next = reinterpret_cast<const char*>(slice) + slice->bytes();
    const int64_t share = slice->bytes() / kLanes * Rows::kCount;
    for (size_t lane = 0, lanes = slice->lanes; lane < lanes; lane += Rows::kCount) {
      // The first rows of a slice read all of its cache lines, so prefetch the next slice.
      for (int64_t at = 0; at < share; at += kCacheLine) __builtin_prefetch(next + at);
      next += share;
      for (int r = 0; finishes && r < Rows::kCount; ++r) {
        const int64_t at = slice->rows[lane + r] * pixels;
        prefetch(y + at, Rows::kStride);
        if (residual) prefetch(residual + corner + at, Rows::kStride);
      }
      float* to = finishes ? staged : nullptr;
      if (slice->is_dense) {
        Rows().template multiply<DenseStep>(*slice, lane, block, sums, to);
      } else {
        Rows().template multiply<QuadStep>(*slice, lane, block, sums, to);
      }
    }
    if (finishes) {
      const auto is_outside = [&](uint8_t row) { return row >= all.rows; };
      if (all.rows < kPanelRows &&
          std::any_of(slice->rows, slice->rows + slice->lanes, is_outside)) {
        worker.malformed = true;
        return;
      }
      finish(p, task, {staged, all.channel, slice->lanes, all.stride, slice->rows}, tokens);
    }
    if (task.first_token == 0) checksum.add(slice, slice->bytes());
  }
  worker.checksum += checksum.total();
  worker.malformed |= !panel.finished();
}

// Multiplies a slice by one token, vectorised over its rows. The block of inputs is held in kPairs
// pairs of vectors. If kPairs is 0, each quad's input is loaded from memory.
template <int kPairs, typename Part>
SPARSE_LAYERS_INLINE void multiply_quad_steps(const QuadSlice& slice, const float* block, Bits* sum,
                                              Checksum& checksum) {
  const HeldBlock<kPairs> inputs(block);
  const Part* steps = slice.parts<Part>();
  for (int i = 0, count = slice.counts[0]; i < count; ++i) {
    prefetch_far_ahead(steps + i);
    checksum.add(steps + i, sizeof(Part));
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kLanes / kWidth; ++v) {
      Bits x;
      if constexpr (std::is_same_v<Part, DenseStep>) {
        x = Bits{} + load<uint32_t>(block + i);
      } else {
        x = (Bits)inputs.at(steps[i].columns + v * kWidth);
      }
      // A separate addition has a shorter latency than the dot product.
      sum[v] += dot(Bits{}, x, load<Bits>(steps[i].values + v * kWidth));
    }
  }
}

// Multiplies a panel by one token, into the worker's sums. This is memory-bound.
void multiply_quad_token(Panel panel, const PackedWeight& weight, Worker& worker) {
  constexpr int kPairs = kWidth == kLanes ? 2 : 0;
  uint32_t sums[kPanelRows] = {};
  Checksum checksum;
  while (const QuadSlice* slice = panel.take<QuadSlice>(weight.columns())) {
    const float* block = pinned(worker.tile + slice->first_column);
    Bits sum[kLanes / kWidth] = {};
    checksum.add(slice, sizeof *slice);
    if (slice->is_dense) {
      multiply_quad_steps<0, DenseStep>(*slice, block, sum, checksum);
    } else if (weight.block_columns <= 2 * kPairs * kWidth) {
      multiply_quad_steps<kPairs, QuadStep>(*slice, block, sum, checksum);
    } else if (weight.block_columns <= 4 * kPairs * kWidth) {
      multiply_quad_steps<2 * kPairs, QuadStep>(*slice, block, sum, checksum);
    } else {
      multiply_quad_steps<0, QuadStep>(*slice, block, sum, checksum);
    }
    uint32_t lanes[kLanes];
    std::memcpy(lanes, sum, sizeof lanes);
    for (int lane = 0; lane < kLanes; ++lane) sums[slice->rows[lane]] += lanes[lane];
  }
  std::memcpy(worker.sums, sums, sizeof sums);
  worker.checksum += checksum.total();
  worker.malformed |= !panel.finished();
}
