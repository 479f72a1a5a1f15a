// Turns sums into outputs, by applying an Epilogue. A part of common.h.

// Some rows' sums for one tile: `rows` rows of `stride` 32-bit words.
struct Sums {
  const float* values;
  int64_t channel;  // the first output channel of the panel
  int rows, stride;
  const uint8_t* order;  // each row's place in the panel; null if they are in order
};

// A vector of outputs runs along pixels or along channels. These read what differs from lane to
// lane, and what is the same in all.
template <typename Lanes>
struct EachLane {
  const Lanes& lanes;
  template <typename T>
  SPARSE_LAYERS_INLINE Floats operator()(const T* values) const {
    return lanes.load(reinterpret_cast<const float*>(values));
  }
};
template <typename Lanes>
EachLane(const Lanes&) -> EachLane<Lanes>;
struct EveryLane {
  template <typename T>
  SPARSE_LAYERS_INLINE Floats operator()(const T* value) const {
    return (Floats)(Bits{} + load<uint32_t>(value));
  }
};

// An Epilogue's factors for one vector of outputs.
struct Factors {
  Floats scale, shift, after_scale, after_shift;

  template <typename Read>
  SPARSE_LAYERS_INLINE Factors(const Epilogue& e, int64_t channel, Read read)
      : scale(read(e.scale + channel)),
        shift(read(e.shift + channel)),
        after_scale(read(e.after_scale + channel)),
        after_shift(read(e.after_shift + channel)) {}

  // Writes kCount vectors of outputs, which are `step` apart. The residual may be null.
  template <Activation kActivation, int kCount, typename Lanes>
  SPARSE_LAYERS_INLINE void finish(Floats (&sums)[kCount], const float* residual, float* y,
                                   int64_t step, const Lanes& lanes) const {
    SPARSE_LAYERS_EACH(i) sums[i] = sums[i] * scale + shift;
    if (residual) SPARSE_LAYERS_EACH(i) sums[i] += lanes.load(residual + i * step);
    activate<kActivation>(sums);
    SPARSE_LAYERS_EACH(i) lanes.store(y + i * step, sums[i] * after_scale + after_shift);
  }

  template <Activation kActivation, typename Lanes>
  SPARSE_LAYERS_INLINE void finish(Floats sum, const float* residual, float* y,
                                   const Lanes& lanes) const {
    Floats one[] = {sum};
    finish<kActivation>(one, residual, y, 0, lanes);
  }
};

// Returns a place in an array, or null if there is no array.
SPARSE_LAYERS_INLINE const float* within(const float* values, int64_t at) {
  return values ? values + at : nullptr;
}

// Calls `job(at, lanes)` for each vector of `count` values.
template <typename Job>
SPARSE_LAYERS_INLINE void for_each_vector(int64_t count, Job job) {
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth) job(at, AllLanes());
  if (at < count) job(at, FirstLanes(count - at));
}

// The tokens of a float32 tile, whose sums are ready as they are.
struct FloatTokens {
  struct Scale {
    SPARSE_LAYERS_INLINE Floats operator()(Floats sums, Floats) const { return sums; }
  };
  template <typename Read>
  SPARSE_LAYERS_INLINE Scale scale(int, Read) const {
    return {};
  }
  template <typename Read>
  static SPARSE_LAYERS_INLINE Floats row_sum(const int32_t*, int64_t, Read) {
    return Floats{};
  }
};

// The tokens of an int8 tile, with the step and the zero point of each.
struct QuantizedTokens {
  alignas(kCacheLine) float steps[kTileTokens];
  int32_t zeros[kTileTokens];

  // Turns integer sums into floats, without the part that is due to the zero point.
  struct Scale {
    Floats step, zero;
    SPARSE_LAYERS_INLINE Floats operator()(Floats sums, Floats row_sums) const {
      return to_floats((Ints)((Bits)sums - (Bits)zero * (Bits)row_sums)) * step;
    }
  };
  template <typename Read>
  SPARSE_LAYERS_INLINE Scale scale(int token, Read read) const {
    return {read(steps + token), read(zeros + token)};
  }
  template <typename Read>
  static SPARSE_LAYERS_INLINE Floats row_sum(const int32_t* row_sums, int64_t channel, Read read) {
    return read(row_sums + channel);
  }
};

// Prefetches the outputs of a panel and a tile, and their residual, while they are being computed.
// They lie too far apart for the hardware prefetcher.
class OutputLines {
 public:
  OutputLines(const Product& p, const Task& task, const Sums& sums)
      : channels_last_(p.layout.y_last) {
    const int64_t pixels = channels_last_ ? 1 : p.pixels();
    const int64_t plane = task.first_token / pixels * p.outputs() + sums.channel;
    const auto corner = [&](const float* data, int64_t pitch) -> Corner {
      if (channels_last_) return {within(data, plane), p.outputs()};
      return {within(data, plane * pitch + task.first_token % pixels), pitch};
    };
    y_ = corner(p.y, p.pitches.y), residual_ = corner(p.epilogue.residual, p.pitches.residual);
  }

  // These return where a row of the panel starts, if the channels are first.
  float* y(size_t row) const { return const_cast<float*>(y_.data) + row * y_.pitch; }
  const float* residual(size_t row) const { return residual_.data + row * residual_.pitch; }

  // Prefetches the share of kCount rows, which are the panel's `rows` and come after `done` others.
  template <int kCount, int kTokens>
  SPARSE_LAYERS_INLINE void prefetch(int done, const uint8_t* rows) const {
    prefetch<kCount, kTokens>(y_, done, rows);
    if (residual_.data && residual_.data != y_.data)
      prefetch<kCount, kTokens>(residual_, done, rows);
  }

 private:
  struct Corner {
    const float* data;
    int64_t pitch;  // from one channel to the next, or with the channels last from one token
  };

  template <int kCount, int kTokens>
  SPARSE_LAYERS_INLINE void prefetch(Corner corner, int done, const uint8_t* rows) const {
    constexpr int kLine = kLineFloats, kShare = kTokens * kCount / kLine;
    if (channels_last_) {
      const float* first = corner.data + done % kLine / kCount * kShare * corner.pitch;
      SPARSE_LAYERS_UNROLL
      for (int i = 0; i < kShare; ++i) {
        __builtin_prefetch(first + i * corner.pitch + done / kLine * kLine, 0, 2);
      }
      return;
    }
    // A short product would be over before its own lines came, so these are the next tile's.
    SPARSE_LAYERS_EACH(r) {
      const float* next = corner.data + rows[r] * corner.pitch + kTokens + kLine - 1;
      for (int at = 0; at < kTokens; at += kLine) __builtin_prefetch(next + at, 0, 2);
    }
  }

  bool channels_last_;
  Corner y_, residual_;
};

// Writes kCount vectors of pixels of one image, from the tile's `token` on.
template <Activation kActivation, int kCount, typename Tokens, typename Lanes>
SPARSE_LAYERS_INLINE void finish_pixels(const Product& p, const Sums sums, const Tokens& tokens,
                                        int token, int64_t image, int64_t pixel, Lanes lanes) {
  const Epilogue e = p.epilogue;
  const Pitches pitches = p.pitches;
  float* const y = p.y + image * p.outputs() * pitches.y + pixel;
  const float* residual = within(e.residual, image * p.outputs() * pitches.residual + pixel);
  const int32_t* const row_sums = p.weight.row_sums;
  typename Tokens::Scale scales[kCount];
  SPARSE_LAYERS_EACH(v) scales[v] = tokens.scale(token + v * kWidth, EachLane{lanes});
  const float* values = sums.values + token;
  for (int row = 0; row < sums.rows; ++row, values += sums.stride) {
    const int64_t channel = sums.channel + (sums.order ? sums.order[row] : row);
    if (!sums.order) {  // rows are too far apart for the hardware prefetcher
      prefetch(y + (channel + 8) * pitches.y, kCount * kWidth);
      if (residual) prefetch(residual + (channel + 8) * pitches.residual, kCount * kWidth);
    }
    const Floats row_sum = Tokens::row_sum(row_sums, channel, EveryLane());
    Floats x[kCount];
    SPARSE_LAYERS_EACH(v) x[v] = scales[v](lanes.load(values + v * kWidth), row_sum);
    Factors(e, channel, EveryLane())
        .finish<kActivation>(x, within(residual, channel * pitches.residual),
                             y + channel * pitches.y, kWidth, lanes);
  }
}

template <Activation kActivation, typename Tokens>
void finish_channels_first(const Product& p, const Task& task, const Sums& sums,
                           const Tokens& tokens) {
  const int64_t pixels = p.pixels();
  int64_t image = task.first_token / pixels, pixel = task.first_token % pixels;
  for (int token = 0; token < task.tokens;) {
    const int64_t left = std::min<int64_t>(task.tokens - token, pixels - pixel);
    int count = std::min<int64_t>(left, kWidth);
    if (left < kWidth) {
      finish_pixels<kActivation, 1>(p, sums, tokens, token, image, pixel, FirstLanes(left));
    } else {
      with_vectors<4>(left / kWidth, [&](auto vectors) {
        finish_pixels<kActivation, vectors()>(p, sums, tokens, token, image, pixel, AllLanes());
        count = vectors() * kWidth;
      });
    }
    token += count, pixel += count;
    if (pixel == pixels) pixel = 0, ++image;
  }
}

template <Activation kActivation, typename Tokens>
void finish_channels_last(const Product& p, const Task& task, const Sums& given,
                          const Tokens& tokens) {
  // A cache line of tokens at a time, so that each line of sums is fetched once.
  constexpr int kBatch = 16, kCount = 4;
  const Epilogue e = p.epilogue;
  const Sums sums = given;
  const int64_t outputs = p.outputs(), corner = task.first_token * outputs + sums.channel;
  float* const y = p.y;
  for (int first = 0; first < task.tokens; first += kBatch) {
    const int end = std::min(first + kBatch, task.tokens);
    for_each_vector(
        sums.rows, [&](int row, const auto& lanes) __attribute__((always_inline)) {
          const Factors factors(e, sums.channel + row, EachLane{lanes});
          const Floats row_sum =
              Tokens::row_sum(p.weight.row_sums, sums.channel + row, EachLane{lanes});
          for (int token = first; token < end; token += kCount) {
            const float* from = sums.values + row * sums.stride + token;
            const int64_t at = corner + token * outputs + row;
            const auto scaled = [&](int i, Floats x) __attribute__((always_inline)) {
              return tokens.scale(token + i, EveryLane())(x, row_sum);
            };
            Floats x[kCount] = {load(from)};
            if (sums.stride > 1) transpose([&](int r) { return from + r * sums.stride; }, x);
            if (token + kCount <= end) {
              SPARSE_LAYERS_EACH(i) x[i] = scaled(i, x[i]);
              factors.finish<kActivation>(x, within(e.residual, at), y + at, outputs, lanes);
              continue;
            }
            for (int64_t i = 0, own = at; token + i < end; ++i, own += outputs) {
              factors.finish<kActivation>(scaled(i, x[0]), within(e.residual, own), y + own, lanes);
              x[0] = x[1], x[1] = x[2];
            }
          }
        });
  }
}

template <typename Tokens>
using Finisher = void (*)(const Product&, const Task&, const Sums&, const Tokens&);

template <Activation kActivation, typename Tokens>
void finish_tile(const Product& p, const Task& task, const Sums& sums, const Tokens& tokens) {
  if (p.layout.y_last || sums.stride == 1) {
    finish_channels_last<kActivation>(p, task, sums, tokens);
  } else {
    finish_channels_first<kActivation>(p, task, sums, tokens);
  }
}

// Returns the function that writes a tile's outputs, compiled for this activation.
template <typename Tokens>
Finisher<Tokens> finisher(Activation activation) {
  return specialised(activation,
                     [](auto kind) -> Finisher<Tokens> { return finish_tile<kind(), Tokens>; });
}
