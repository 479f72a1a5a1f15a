// Attention for tiles of queries, vectorised over the queries. The softmax then needs no sum across
// lanes, and keys and values may have any strides. A part of float32.h.

// Prefetches some rows of a head bit by bit. They lie too far apart for the hardware prefetcher.
class RowsAhead {
 public:
  // Spreads `rows` rows of `length` columns over `calls` calls.
  template <typename T>
  RowsAhead(const Heads<T>& tensor, const float* first, int64_t rows, int64_t length, int64_t calls)
      : next_(first), step_(tensor.row), length_(length), left_(rows) {
    if (tensor.column > 1)
      step_ = tensor.column, left_ = tensor.row == 1 ? length : 0, length_ = rows;
    share_ = divide_up(left_, calls);
  }

  SPARSE_LAYERS_INLINE void fetch() {
    for (int64_t i = 0; i < share_ && left_ > 0; ++i, --left_, next_ += step_) {
      for (int64_t at = 0; at < length_; at += kLineFloats) __builtin_prefetch(next_ + at, 0, 2);
    }
  }

 private:
  const float* next_;
  int64_t step_, length_, left_, share_;
};

// Writes `to[row][:] = sum over i of matrix[row][i] * tile[i][:]`, for rows of kTileTokens floats
// of which kVectors vectors are used. It may write up to three rows too many.
template <int kVectors>
void multiply_dense(const float* matrix, int64_t rows, int64_t row_step, int64_t length,
                    int64_t step, const float* tile, float* to, RowsAhead one, RowsAhead other) {
  constexpr int kRows = std::min(4, kAccumulators / kVectors);
  for (int64_t row = 0; row < rows; row += kRows, to += kRows * kTileTokens) {
    one.fetch(), other.fetch();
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
  for (int first = 0; first < round_up(count, kWidth); first += kWidth) {
    const float* rows[kWidth];
    for (int i = 0; i < kWidth; ++i) rows[i] = x + std::min(first + i, count - 1) * row_step;
    int64_t at = 0;
    for (; at + 4 <= length; at += 4) {
      transpose([&](int i) { return rows[i] + at; }, tile + at * kTileTokens + first, kTileTokens);
    }
    for (; at < length; ++at) {
      for (int i = 0; i < kWidth; ++i) tile[at * kTileTokens + first + i] = rows[i][at];
    }
  }
}

// Writes `count` rows of `length` contiguous floats from a tile, each divided by its total.
inline void turn_out(const float* tile, const float* totals, int count, int64_t length, float* y,
                     int64_t row_step) {
  for (int first = 0; first < count; first += 4) {
    float inverses[4];
    for (int i = 0; i < 4; ++i) inverses[i] = 1 / totals[first + i];
    for_each_vector(
        length, [&](int64_t at, const auto& lanes) __attribute__((always_inline)) {
          Floats four[4];
          transpose([&](int i) { return tile + (at + i) * kTileTokens + first; }, four);
          SPARSE_LAYERS_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (first + i < count)
              lanes.store(y + (first + i) * row_step + at, four[i] * inverses[i]);
          }
        });
  }
}

// Replaces kCount vectors of queries' scores by exp(scale * score + mask - the largest), and writes
// the sums of those to `totals`. `mask(key, vector)` gives a vector.
template <int kCount, typename Mask>
SPARSE_LAYERS_INLINE void exponentiate(float* scores, int64_t keys, float scale, Mask mask,
                                       float* totals) {
  Floats most[kCount], total[kCount] = {};
  SPARSE_LAYERS_EACH(v) most[v] = splat(-INFINITY);
  for (int64_t key = 0; key < keys; ++key) {
    float* row = scores + key * kTileTokens;
    SPARSE_LAYERS_EACH(v) {
      const Floats score = load(row + v * kWidth) * scale + mask(key, v);
      most[v] = larger(most[v], score);
      store(row + v * kWidth, score);
    }
  }
  for (float *row = scores, *end = row + keys * kTileTokens; row != end; row += kTileTokens) {
    Floats x[kCount];
    SPARSE_LAYERS_EACH(v) x[v] = at_least((load(row + v * kWidth) - most[v]) * kLog2E, -kMostPower);
    power_of_two(x);
    SPARSE_LAYERS_EACH(v) total[v] += x[v], store(row + v * kWidth, x[v]);
  }
  SPARSE_LAYERS_EACH(v) store(totals + v * kWidth, total[v]);
}

template <typename T>
T* row_of(const Heads<T>& tensor, int64_t batch, int64_t head, int64_t row) {
  return tensor.data + batch * tensor.batch + head * tensor.head + row * tensor.row;
}

// Computes the outputs of `count` queries of one head.
template <int kVectors>
void attend_tile(const Attention& a, int64_t batch, int64_t head, int64_t query, int count,
                 bool is_new_head, float* scratch) {
  float *queries = scratch, *masks = queries + a.key_size * kTileTokens;
  float *scores = masks + a.keys * kTileTokens, *outputs = scores + (a.keys + 4) * kTileTokens;
  float* copied = outputs + (a.value_size + kLanes) * kTileTokens;
  const float* q = row_of(a.q, batch, head, query);
  if (a.q.column <= 1) turn_in(q, a.q.row, count, a.key_size, queries);
  for (int64_t i = 0; a.q.column > 1 && i < a.key_size; ++i) {
    for_each_vector(
        count, [&](int at, const auto& lanes) __attribute__((always_inline)) {
          store(queries + i * kTileTokens + at, lanes.load(q + i * a.q.column + at));
        });
  }
  // The first product fetches what the second needs, and the second what the next head starts with.
  const auto ahead = [&](const auto& tensor, int64_t head, int64_t row, int64_t rows,
                         int64_t length, int64_t work) {
    return RowsAhead(tensor, row_of(tensor, batch, head, row), rows, length, divide_up(work, 4));
  };
  const int64_t once = is_new_head ? a.keys : 0;
  multiply_dense<kVectors>(row_of(a.k, batch, head, 0), a.keys, a.k.row, a.key_size, a.k.column,
                           queries, scores, ahead(a.v, head, 0, once, a.value_size, a.keys),
                           ahead(a.y, head, query, count, a.value_size, a.keys));
  static constexpr float kNoMask = 0;
  const float* mask = a.mask.data ? row_of(a.mask, batch, head, query) : &kNoMask;
  const int64_t mask_step = a.mask.data ? a.mask.column : 0;
  const bool by_query = a.mask.data && a.mask.row;
  if (by_query) turn_in(mask, a.mask.row, count, mask_step ? a.keys : 1, masks);
  float totals[kVectors * kWidth];
  const auto of_query = [&](int64_t key, int v) {
    return load(masks + key * mask_step * kTileTokens + v * kWidth);
  };
  const auto of_key = [&](int64_t key, int) { return splat(mask[key * mask_step]); };
  if (by_query) {
    exponentiate<kVectors>(scores, a.keys, a.scale, of_query, totals);
  } else {
    exponentiate<kVectors>(scores, a.keys, a.scale, of_key, totals);
  }
  // A head's rows of values may lie so that they all share a few sets of the cache.
  const float* values = row_of(a.v, batch, head, 0);
  int64_t value_step = a.v.row;
  if (a.v.column == 1 && value_step % (4 * kLineFloats) == 0) {
    value_step = a.value_size + 4;
    for (int64_t key = 0; is_new_head && key < a.keys; ++key) {
      for_each_vector(
          a.value_size, [&](int64_t at, const auto& lanes) __attribute__((always_inline)) {
            lanes.store(copied + key * value_step + at, lanes.load(values + key * a.v.row + at));
          });
    }
    values = copied;
  }
  multiply_dense<kVectors>(values, a.value_size, a.v.column, a.keys, value_step, scores, outputs,
                           ahead(a.k, head + 1, 0, once, a.key_size, a.value_size),
                           ahead(a.q, head + 1, query, count, a.key_size, a.value_size));
  float* y = row_of(a.y, batch, head, query);
  if (a.y.column <= 1) return turn_out(outputs, totals, count, a.value_size, y, a.y.row);
  for_each_vector(
      count, [&](int at, const auto& lanes) __attribute__((always_inline)) {
        const Floats inverse = 1 / load(totals + at);
        for (int64_t i = 0; i < a.value_size; ++i) {
          lanes.store(y + i * a.y.column + at, load(outputs + i * kTileTokens + at) * inverse);
        }
      });
}

// Computes the tiles from `tile` to `end`, counted over batch, heads and kTileTokens queries.
void attend(const Attention& a, int64_t tile, int64_t end, float* scratch) {
  // Narrow tiles leave registers for several rows, which share their loads.
  constexpr int kVectors = kAccumulators >= 16 ? 4 : 2;
  const int64_t tiles = divide_up(a.queries, kTileTokens);
  for (int64_t last_head = -1; tile < end; ++tile) {
    const int64_t first = tile % tiles * kTileTokens, head = tile / tiles;
    const int64_t last = std::min(first + kTileTokens, a.queries);
    for (int64_t query = first; query < last; query += kVectors * kWidth) {
      const int count = std::min<int64_t>(last - query, kVectors * kWidth);
      with_vectors<kVectors>(divide_up(count, kWidth), [&](auto vectors) {
        attend_tile<vectors()>(a, head / a.heads, head % a.heads, query, count, head != last_head,
                               scratch);
      });
      last_head = head;
    }
  }
}
