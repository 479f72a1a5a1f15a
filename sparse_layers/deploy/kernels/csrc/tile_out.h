// Turns sums into outputs, by applying an Epilogue. A part of common.h.

// Some rows' sums for one tile: `rows` rows of `stride` 32-bit words.
struct Sums {
  const float* values;
  int64_t channel;  // the first output channel of the panel
  int rows, stride;
  const uint8_t* order;  // each row's place in the panel; null if they are in order
};

// A line of outputs runs along pixels or along channels. A factor that is the same all along it is
// a number, and one that varies is a pointer. These return either as a vector.
template <typename Lanes>
SPARSE_LAYERS_INLINE Floats part(float value, int64_t, const Lanes&) {
  return splat(value);
}
template <typename Lanes>
SPARSE_LAYERS_INLINE Floats part(const float* values, int64_t at, const Lanes& lanes) {
  return lanes.load(values + at);
}
template <typename Lanes>
SPARSE_LAYERS_INLINE Bits part(int32_t value, int64_t, const Lanes&) {
  return Bits{} + static_cast<uint32_t>(value);
}
template <typename Lanes>
SPARSE_LAYERS_INLINE Bits part(const int32_t* values, int64_t at, const Lanes& lanes) {
  return (Bits)lanes.load(reinterpret_cast<const float*>(values + at));
}

// A line of float32 sums.
struct FloatLine {
  const float* sums;

  template <typename Lanes>
  SPARSE_LAYERS_INLINE Floats read(int64_t at, const Lanes& lanes) const {
    return part(sums, at, lanes);
  }
};

// A line of integer sums, from which each token's zero point must still be removed.
template <typename Step, typename Zero, typename RowSum>
struct IntegerLine {
  const float* sums;
  Step step;
  Zero zero;
  RowSum row_sum;

  template <typename Lanes>
  SPARSE_LAYERS_INLINE Floats read(int64_t at, const Lanes& lanes) const {
    const Bits offset = part(zero, at, lanes) * part(row_sum, at, lanes);
    return to_floats((Ints)((Bits)part(sums, at, lanes) - offset)) * part(step, at, lanes);
  }
};

// The tokens of a float32 tile.
struct FloatTokens {
  FloatLine along_pixels(const Product&, const float* sums, int, int64_t) const { return {sums}; }
  FloatLine along_channels(const Product&, const float* sums, int, int64_t) const { return {sums}; }
};

// The tokens of an int8 tile, with the step and the zero point of each.
struct QuantizedTokens {
  alignas(kCacheLine) float steps[kTileTokens];
  int32_t zeros[kTileTokens];

  IntegerLine<const float*, const int32_t*, int32_t> along_pixels(const Product& p,
                                                                  const float* sums, int token,
                                                                  int64_t channel) const {
    return {sums, steps + token, zeros + token, p.weight.row_sums[channel]};
  }
  IntegerLine<float, int32_t, const int32_t*> along_channels(const Product& p, const float* sums,
                                                             int token, int64_t channel) const {
    return {sums, steps[token], zeros[token], p.weight.row_sums + channel};
  }
};

// Writes `count` contiguous outputs from `y + start` on: pixels of one channel, or with
// kAlongChannels the channels from `channel` on.
template <Activation kActivation, bool kAlongChannels, typename Line>
SPARSE_LAYERS_INLINE void finish_line(const Line& line, const Epilogue& e, int64_t channel,
                                      int64_t start, int64_t count, float* y) {
  const auto factor = [&](const float* values) {
    if constexpr (kAlongChannels) {
      return values + channel;
    } else {
      return values[channel];
    }
  };
  const auto scale = factor(e.scale), shift = factor(e.shift);
  const auto after_scale = factor(e.after_scale), after_shift = factor(e.after_shift);
  const auto outputs = [&](int64_t at, const auto& lanes) __attribute__((always_inline)) {
    Floats sum = line.read(at, lanes) * part(scale, at, lanes) + part(shift, at, lanes);
    if (e.residual) sum += part(e.residual + start, at, lanes);
    return activated<kActivation>(sum) * part(after_scale, at, lanes) +
           part(after_shift, at, lanes);
  };
  int64_t at = 0;
  for (; at + kWidth <= count; at += kWidth) store(y + start + at, outputs(at, AllLanes()));
  if (at < count) {
    const FirstLanes lanes(count - at);
    lanes.store(y + start + at, outputs(at, lanes));
  }
}

template <Activation kActivation, typename Tokens>
void finish_channels_first(const Product& p, const Task& task, const Sums& sums,
                           const Tokens& tokens) {
  const Epilogue e = p.epilogue;
  const int64_t pixels = p.pixels();
  int64_t image = task.first_token / pixels, pixel = task.first_token % pixels;
  for (int token = 0, count; token < task.tokens; token += count, ++image, pixel = 0) {
    count = std::min<int64_t>(task.tokens - token, pixels - pixel);
    const int64_t first = image * p.outputs() * pixels + pixel;
    for (int row = 0; row < sums.rows; ++row) {
      const int64_t channel = sums.channel + (sums.order ? sums.order[row] : row);
      const int64_t at = first + channel * pixels;
      if (!sums.order) {  // rows are too far apart for the hardware prefetcher
        prefetch(p.y + at + 8 * pixels, count);
        if (e.residual) prefetch(e.residual + at + 8 * pixels, count);
      }
      const float* values = sums.values + row * sums.stride + token;
      finish_line<kActivation, false>(tokens.along_pixels(p, values, token, channel), e, channel,
                                      at, count, p.y);
    }
  }
}

template <Activation kActivation, typename Tokens>
void finish_channels_last(const Product& p, const Task& task, const Sums& sums,
                          const Tokens& tokens) {
  // A cache line of tokens at a time, so that each line of sums is fetched once.
  constexpr int kBatch = 16, kPitch = kPanelRows + 16;
  alignas(kCacheLine) float turned[kBatch][kPitch];
  const Epilogue e = p.epilogue;
  const int stride = sums.stride;
  for (int first = 0; first < task.tokens; first += kBatch) {
    const int count = std::min(kBatch, task.tokens - first);
    for (int row = 0; stride > 1 && row < sums.rows; row += kStripLanes) {
      for (int i = 0; i < count; i += 4) {
        const float* from = sums.values + row * stride + first + i;
        transpose([&](int r) { return from + r * stride; }, turned[i] + row, kPitch);
      }
    }
    for (int i = 0; i < count; ++i) {
      const float* values = stride > 1 ? turned[i] : sums.values;
      const int64_t at = (task.first_token + first + i) * p.outputs() + sums.channel;
      finish_line<kActivation, true>(tokens.along_channels(p, values, first + i, sums.channel), e,
                                     sums.channel, at, sums.rows, p.y);
    }
  }
}

template <typename Tokens>
using Finisher = void (*)(const Product&, const Task&, const Sums&, const Tokens&);

template <Activation kActivation, typename Tokens>
void finish_tile(const Product& p, const Task& task, const Sums& sums, const Tokens& tokens) {
  if (p.channels_last || sums.stride == 1) {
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
