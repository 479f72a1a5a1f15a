// Turns a panel's sums into outputs: scale, shift, residual and activation. A part of kernel.h.

// A panel's sums for one tile: `rows` rows of `stride` floats, from this output channel on.
struct Sums {
  const float* values;
  int64_t channel;
  int rows, stride;
};

// Returns a vector from one number, or from `count` floats of an array. A scale or shift is one
// number along a run of pixels, and an array along a run of channels.
SPARSE_LAYERS_INLINE Floats part(float value, int64_t, int) { return splat(value); }
SPARSE_LAYERS_INLINE Floats part(const float* values, int64_t at, int count) {
  if (count == kWidth) return load(values + at);
  Floats some = {};
  std::memcpy(&some, values + at, count * sizeof(float));
  return some;
}

// Applies the scale, shift, residual and activation to sums, and writes the outputs.
template <Activation kActivation>
struct Finish {
  template <typename Factor>
  static SPARSE_LAYERS_INLINE Floats vector(const float* sums, Factor scale, Factor shift,
                                            const float* residual, int64_t at, int count) {
    Floats y = part(sums, at, count) * part(scale, at, count) + part(shift, at, count);
    if (residual) y += part(residual, at, count);
    return activated<kActivation>(y);
  }

  // Writes `count` contiguous outputs.
  template <typename Factor>
  static SPARSE_LAYERS_INLINE void line(const float* sums, Factor scale, Factor shift,
                                        const float* residual, int64_t count, float* y) {
    if (count < kWidth) {
      const Floats some = vector(sums, scale, shift, residual, 0, count);
      std::memcpy(y, &some, count * sizeof(float));
      return;
    }
    for (int64_t next = 0; next < count; next += kWidth) {
      const int64_t at = std::min(next, count - kWidth);  // the last two vectors may overlap
      store(y + at, vector(sums, scale, shift, residual, at, kWidth));
    }
  }

  static void channels_first(const Product& p, const Task& task, const Sums& sums) {
    const int64_t pixels = p.pixels();
    for (int token = 0, count; token < task.tokens; token += count) {
      const int64_t image = (task.first_token + token) / pixels;
      const int64_t pixel = (task.first_token + token) % pixels;
      count = std::min<int64_t>(task.tokens - token, pixels - pixel);
      int64_t at = (image * p.outputs() + sums.channel) * pixels + pixel;
      for (int row = 0; row < sums.rows; ++row, at += pixels) {
        // Rows are too far apart for the hardware prefetcher.
        for (int ahead = 0; ahead < count + 15; ahead += 16) {
          __builtin_prefetch(p.y + at + 8 * pixels + ahead);
          if (p.residual) __builtin_prefetch(p.residual + at + 8 * pixels + ahead);
        }
        line(sums.values + row * sums.stride + token, p.scale[sums.channel + row],
             p.shift[sums.channel + row], p.residual ? p.residual + at : nullptr, count, p.y + at);
      }
    }
  }

  // Writes the output channels of one token, whose sums are contiguous in `values`.
  static void one_token(const Product& p, int64_t token, const Sums& sums, const float* values) {
    const int64_t at = token * p.outputs() + sums.channel;
    line(values, p.scale + sums.channel, p.shift + sums.channel,
         p.residual ? p.residual + at : nullptr, sums.rows, p.y + at);
  }

  static void channels_last(const Product& p, const Task& task, const Sums& sums) {
    // A cache line of tokens at a time, so that each line of sums is fetched once.
    constexpr int kBatch = 16, kPitch = kPanelRows + 16;
    alignas(kCacheLine) float turned[kBatch][kPitch];
    const int stride = sums.stride;
    for (int first = 0; first < task.tokens; first += kBatch) {
      const int count = std::min(kBatch, task.tokens - first);
      for (int row = 0; row < sums.rows; row += kStripLanes) {
        for (int i = 0; i < count; i += 4) {
          const float* from = sums.values + row * stride + first + i;
          transpose([&](int r) { return from + r * stride; }, turned[i] + row, kPitch);
        }
      }
      for (int i = 0; i < count; ++i) one_token(p, task.first_token + first + i, sums, turned[i]);
    }
  }

  static void run(const Product& p, const Task& task, const Sums& sums) {
    if (sums.stride == 1) return one_token(p, 0, sums, sums.values);
    p.channels_last ? channels_last(p, task, sums) : channels_first(p, task, sums);
  }
};

template <Activation kActivation>
struct ActivateAll {
  static void run(const float* x, int64_t count, float* y) {
    Finish<kActivation>::line(x, 1.f, 0.f, nullptr, count, y);
  }
};

void activate_all(Activation activation, const float* x, int64_t count, float* y) {
  specialised<ActivateAll>(activation, x, count, y);
}
