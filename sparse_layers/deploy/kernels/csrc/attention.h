// Attention for tiles of queries, vectorised over the queries. The softmax then needs no sum across
// lanes, and keys and values may have any strides. A part of float32.h.

// Writes `to[row][:] = sum over i of matrix[row][i] * tile[i][:]`, for rows of kTileTokens floats
// of which kVectors vectors are used. It may write up to three rows too many.
template <int kVectors>
void multiply_dense(const float* matrix, int64_t rows, int64_t row_step, int64_t length,
                    int64_t step, const float* tile, float* to) {
  constexpr int kRows = std::min(4, kAccumulators / kVectors);
  for (int64_t row = 0; row < rows; row += kRows, to += kRows * kTileTokens) {
    const float* from[kRows];
    for (int r = 0; r < kRows; ++r) from[r] = matrix + std::min(row + r, rows - 1) * row_step;
    Floats sum[kRows][kVectors] = {};
    for (int64_t i = 0; i < length; ++i) {
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats value = splat(from[r][i * step]);
        SPARSE_LAYERS_UNROLL
        for (int v = 0; v < kVectors; ++v)
          sum[r][v] += value * load(tile + i * kTileTokens + v * kWidth);
      }
    }
    SPARSE_LAYERS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      SPARSE_LAYERS_UNROLL
      for (int v = 0; v < kVectors; ++v) store(to + r * kTileTokens + v * kWidth, sum[r][v]);
    }
  }
}

// Writes the transpose of `count` rows of `length` contiguous floats into a tile. The last row is
// repeated to fill its vector.
inline void turn_in(const float* x, int64_t row_step, int count, int64_t length, float* tile) {
  for (int first = 0; first < round_up(count, kWidth); first += kStripLanes) {
    const float* rows[kStripLanes];
    for (int i = 0; i < kStripLanes; ++i) rows[i] = x + std::min(first + i, count - 1) * row_step;
    int64_t at = 0;
    for (; at + 4 <= length; at += 4) {
      transpose([&](int i) { return rows[i] + at; }, tile + at * kTileTokens + first, kTileTokens);
    }
    for (; at < length; ++at) {
      for (int i = 0; i < kStripLanes; ++i) tile[at * kTileTokens + first + i] = rows[i][at];
    }
  }
}

// Writes `count` rows of `length` contiguous floats from a tile, each divided by its total.
inline void turn_out(const float* tile, const float* totals, int count, int64_t length, float* y,
                     int64_t row_step) {
  constexpr int kRun = 16;
  for (int first = 0; first < count; first += 4) {
    for (int64_t start = 0; start < length; start += kRun) {
      float turned[4][kRun];
      for (int at = 0; at < kRun; at += kStripLanes) {
        const float* from = tile + (start + at) * kTileTokens + first;
        transpose([&](int i) { return from + i * kTileTokens; }, turned[0] + at, kRun);
      }
      for (int i = first; i < std::min(first + 4, count); ++i) {
        for (int at = 0; at < kRun; at += kWidth) {
          FirstLanes(length - start - at)
              .store(y + i * row_step + start + at, load(turned[i - first] + at) / totals[i]);
        }
      }
    }
  }
}

// Replaces one vector of queries' scores by exp(scale * score + mask - the largest), and returns
// the sum of those. `mask(key)` gives a vector.
template <typename Mask>
SPARSE_LAYERS_INLINE Floats exponentiate(float* scores, int64_t keys, float scale, Mask mask) {
  Floats most = splat(-INFINITY), total = {};
  for (int64_t key = 0; key < keys; ++key) {
    const Floats score = load(scores + key * kTileTokens) * scale + mask(key);
    most = most > score ? most : score;
    store(scores + key * kTileTokens, score);
  }
  for (int64_t key = 0; key < keys; ++key) {
    const Floats weight = exponential(load(scores + key * kTileTokens) - most);
    total += weight;
    store(scores + key * kTileTokens, weight);
  }
  return total;
}

template <typename T>
T* row_of(const Heads<T>& tensor, int64_t batch, int64_t head, int64_t row) {
  return tensor.data + batch * tensor.batch + head * tensor.head + row * tensor.row;
}

// Computes the outputs of `count` queries of one head.
template <int kVectors>
void attend_tile(const Attention& a, int64_t batch, int64_t head, int64_t query, int count,
                 float* scratch) {
  float *queries = scratch, *masks = queries + a.key_size * kTileTokens;
  float *scores = masks + a.keys * kTileTokens, *outputs = scores + (a.keys + 4) * kTileTokens;
  turn_in(row_of(a.q, batch, head, query), a.q.row, count, a.key_size, queries);
  multiply_dense<kVectors>(row_of(a.k, batch, head, 0), a.keys, a.k.row, a.key_size, a.k.column,
                           queries, scores);
  static constexpr float kNoMask = 0;
  const float* mask = a.mask.data ? row_of(a.mask, batch, head, query) : &kNoMask;
  const int64_t mask_step = a.mask.data ? a.mask.column : 0;
  const bool by_query = a.mask.data && a.mask.row;
  if (by_query) turn_in(mask, a.mask.row, count, mask_step ? a.keys : 1, masks);
  float totals[kVectors * kWidth];
  for (int at = 0; at < kVectors * kWidth; at += kWidth) {
    const auto of_query = [&](int64_t key) {
      return load(masks + key * mask_step * kTileTokens + at);
    };
    const auto of_key = [&](int64_t key) { return splat(mask[key * mask_step]); };
    store(totals + at, by_query ? exponentiate(scores + at, a.keys, a.scale, of_query)
                                : exponentiate(scores + at, a.keys, a.scale, of_key));
  }
  multiply_dense<kVectors>(row_of(a.v, batch, head, 0), a.value_size, a.v.column, a.keys, a.v.row,
                           scores, outputs);
  turn_out(outputs, totals, count, a.value_size, row_of(a.y, batch, head, query), a.y.row);
}

// Computes the tiles from `tile` to `end`, counted over batch, heads and kTileTokens queries.
void attend(const Attention& a, int64_t tile, int64_t end, float* scratch) {
  // Narrow tiles leave registers for several rows, which share their loads.
  constexpr int kVectors = kAccumulators >= 16 ? 4 : 2;
  const int64_t tiles = divide_up(a.queries, kTileTokens);
  for (; tile < end; ++tile) {
    const int64_t first = tile % tiles * kTileTokens, head = tile / tiles;
    const int64_t last = std::min(first + kTileTokens, a.queries);
    for (int64_t query = first; query < last; query += kVectors * kWidth) {
      const int count = std::min<int64_t>(last - query, kVectors * kWidth);
      with_vectors<kVectors>(divide_up(count, kWidth), [&](auto vectors) {
        attend_tile<vectors()>(a, head / a.heads, head % a.heads, query, count, scratch);
      });
    }
  }
}
