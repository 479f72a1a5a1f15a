// Multiplies a panel of a GroupedWeight by a tile of tokens. A part of int8.h.

// The sums of a group of rows for kVectors vectors of tokens, while they are in registers.
template <int kVectors>
class GroupSums {
 public:
  static constexpr int kStride = kVectors * kWidth;

  // Starts from the rows' sums in `sums`, or from zero if that is null.
  SPARSE_LAYERS_INLINE GroupSums(const RowGroup& group, const float* sums) {
    if (!sums) return;
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kGroupRows; ++r) {
      const float* from = pinned(sums + size_t{group.rows[r]} * kStride);
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) sum_[r][v] = load<Bits>(from + v * kWidth);
    }
  }

  // Adds the group's products with a block of the tile, and returns where the group ends.
  SPARSE_LAYERS_INLINE const uint32_t* multiply(const RowGroup& group, const float* block,
                                                int width) {
    const uint32_t* at = reinterpret_cast<const uint32_t*>(&group + 1);
    if (group.steps[0] != RowGroup::kDense) return add_steps<1>(group, at, block);
    for (const float* end = block + width * kStride; block != end; block += kStride) {
      prefetch_weights(at);
      add<(1 << kGroupRows) - 1>(block, [&](int i) { return Bits{} + at[i]; });
      at += kGroupRows;
    }
    return at;
  }

  SPARSE_LAYERS_INLINE const auto& all() const { return sum_; }

  SPARSE_LAYERS_INLINE void store_row(int r, float* to) const {
    to = pinned(to);
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + v * kWidth, (Floats)sum_[r][v]);
  }

 private:
  // The hardware prefetcher stops at the end of each page.
  static SPARSE_LAYERS_INLINE void prefetch_weights(const uint32_t* at) {
    __builtin_prefetch(at + 512);
  }

  // Adds the products of one column with the rows in kSet. `quad(i)` broadcasts their weights.
  template <unsigned kSet, typename Quads>
  SPARSE_LAYERS_INLINE void add(const float* column, Quads quad) {
    constexpr int kRows = rows_in(kSet);
    Bits weights[kGroupRows] = {};
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < kRows; ++i) weights[i] = quad(i);
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Bits x = (Bits)unfused(load(column + v * kWidth));  // or GCC loads it for each use
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kGroupRows; ++r) {
        if (kSet >> r & 1) sum_[r][v] = dot(sum_[r][v], x, weights[rows_in(kSet % (1 << r))]);
      }
    }
  }

  // Adds one step, from its kIndex-th column on, whose rows are the next set from kSet on.
  template <int kLevel, int kIndex = 0, unsigned kSet = 1>
  SPARSE_LAYERS_INLINE void add_step(uint64_t columns, const uint32_t* quads, const float* block) {
    if constexpr (kSet < 1 << kGroupRows) {
      constexpr bool kIsNext = rows_in(kSet) == kLevel;
      if constexpr (kIsNext) {
        add<kSet>(pinned(block + (columns >> 8 * kIndex & 255) * kStride), [&](int i) {
          if (kLevel == 1) return (Bits)splat_one_of<kGroupRows>(quads, kIndex);
          return Bits{} + quads[kIndex * kLevel + i];
        });
      }
      add_step<kLevel, kIndex + kIsNext, kSet + 1>(columns, quads, block);
    }
  }

  // Adds the steps of kLevel and of all higher levels.
  template <int kLevel>
  SPARSE_LAYERS_INLINE const uint32_t* add_steps(const RowGroup& group, const uint32_t* at,
                                                 const float* block) {
    constexpr int kHead = column_words(kLevel, kGroupRows);
    constexpr int kWords = kHead + kLevel * sets_at(kLevel, kGroupRows);
    for (const uint32_t* end = at + group.steps[kLevel - 1] * kWords; at != end; at += kWords) {
      prefetch_weights(at);
      add_step<kLevel>(kHead == 1 ? *at : load<uint64_t>(at), at + kHead, block);
    }
    if constexpr (kLevel < kGroupRows) return add_steps<kLevel + 1>(group, at, block);
    return at;
  }

  Bits sum_[kGroupRows][kVectors] = {};
};

// Multiplies a panel by the worker's tile. Channels-first outputs are written as soon as their rows
// are complete, while the sums are in the first-level cache. Others stay in the worker's sums.
template <int kVectors>
void multiply_quad_tile(const Product& p, const Task& task, const uint32_t* at, const Sums& all,
                        const QuantizedTokens& tokens, Finisher<QuantizedTokens> finish,
                        const Worker& worker) {
  constexpr int kStride = kVectors * kWidth;
  alignas(kCacheLine) float staged[kLanes * kStride];
  uint8_t staged_rows[kLanes];
  const int64_t columns = p.weight.columns(), block_columns = worker.grouped->block_columns;
  const OutputLines lines(p, task, all);
  const GroupWriter<kVectors> writer(p, task, all.channel, tokens, lines);
  const int rows = all.rows;
  float* sums = worker.sums;
  for (int64_t first = 0; first < columns; first += block_columns) {
    const float* block = worker.tile + first * kStride;
    const int width = std::min(block_columns, columns - first);
    const bool is_last = first + width == columns, finishes = is_last && !p.layout.y_last;
    for (int row = 0; row < rows; row += kGroupRows) {
      const RowGroup& group = *reinterpret_cast<const RowGroup*>(at);
      if (is_last) lines.prefetch<kGroupRows, kStride>(row, group.rows);
      GroupSums<kVectors> group_sums(group, first == 0 ? nullptr : sums);
      at = group_sums.multiply(group, block, width);
      if (is_last && writer.applies()) {
        writer.write(group, group_sums.all());
        continue;
      }
      const int lane = row % kLanes;
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kGroupRows; ++r) {
        group_sums.store_row(
            r, finishes ? staged + (lane + r) * kStride : sums + size_t{group.rows[r]} * kStride);
      }
      if (!finishes) continue;
      std::memcpy(staged_rows + lane, group.rows, kGroupRows);
      if (lane + kGroupRows == kLanes || row + kGroupRows >= all.rows) {
        const int count = std::min(kLanes, all.rows - (row - lane));
        finish(p, task, {staged, all.channel, count, kStride, staged_rows}, tokens);
      }
    }
  }
}
