// Depthwise convolution and max pooling with the common windows. A strip of columns slides down the
// plane, so each input is loaded once for each column of the window. A part of float32.h.

// The two ways to reduce a window.
struct WeightedSum {
  static constexpr float kStart = 0;
  static SPARSE_LAYERS_INLINE Floats weight(const float* weights, int64_t tap) {
    return splat(weights[tap]);
  }
  static SPARSE_LAYERS_INLINE Floats add(Floats sum, Floats x, Floats w) { return sum + x * w; }
};
struct Maximum {
  static constexpr float kStart = -INFINITY;
  static SPARSE_LAYERS_INLINE Floats weight(const float*, int64_t) { return Floats{}; }
  static SPARSE_LAYERS_INLINE Floats add(Floats most, Floats x, Floats) { return larger(most, x); }
};

// Writes one plane of y from its sums, which may lie in its place.
inline void finish_filtered(const Filter& f, int64_t plane, const float* sums) {
  specialised(f.epilogue.activation, [&](auto kind) {
    finish_plane<kind()>(f.epilogue, plane % f.outputs, sums,
                         within(f.epilogue.residual, plane * f.pitches.residual),
                         f.down.out * f.across.out, f.y + plane * f.pitches.y);
  });
}

// One vector of output columns, for a window of kSize columns that moves by kStride.
template <int kSize, int kStride>
class Strip {
 public:
  Strip() = default;
  SPARSE_LAYERS_INLINE Strip(const Axis& across, int64_t column)
      : start_(column * kStride - across.padding), outputs_(across.out - column) {
    for (int i = 0; i < kLoads; ++i) {
      inside_[i] = LaneRange(-start_ - offset(i), across.in - start_ - offset(i));
    }
  }

  // Returns the column of the input at which the first window starts.
  int64_t start() const { return start_; }

  // Returns the inputs that one column of the window meets, from that place in a row on.
  SPARSE_LAYERS_INLINE Floats load(const float* from, int column, float padding) const {
    const auto part = [&](int i) __attribute__((always_inline)) {
      return inside_[i].load(from + offset(i), padding);
    };
    if (kStride == 1) return part(column);
    const Floats low = part(column / 2 * 2), high = part(column / 2 * 2 + 1);
    return column % 2 ? alternate<1>(low, high) : alternate<0>(low, high);
  }

  SPARSE_LAYERS_INLINE void store(float* to, Floats outputs) const { outputs_.store(to, outputs); }

 private:
  // With a stride of two, each pair of vectors serves two columns of the window.
  static constexpr int kLoads = kStride == 1 ? kSize : kSize + 1;
  static constexpr int offset(int i) { return kStride == 1 ? i : i / 2 * 2 + i % 2 * kWidth; }

  int64_t start_;
  LaneRange inside_[kLoads];
  FirstLanes outputs_;
};

// What the strips of all planes share.
template <int kSize, int kAcross>
struct Sliding {
  static constexpr int kMostStrips = 32;
  Axis down;
  int64_t x_width, y_width, x_pitch;
  float low, high;  // of an activation that clamps
  int count;
  Strip<kSize, kAcross> strips[kMostStrips];
};

// Computes some strips of one plane. The epilogue has no residual, and clamps unless kHardSwish.
template <typename Reduction, int kSize, int kDown, int kAcross, bool kHardSwish>
__attribute__((noinline)) void slide_plane(const Sliding<kSize, kAcross>& s, const float* x,
                                           const float* taps, const Epilogue& e, int64_t channel,
                                           float* corner) {
  constexpr int kOpen = (kSize + kDown - 1) / kDown;  // the output rows that an input row adds to
  const Factors factors(e, channel, EveryLane());
  const float low = s.low, high = s.high;
  const int64_t x_width = s.x_width, y_width = s.y_width;
  const uint64_t height = s.down.in;
  Floats weights[kSize * kSize];
#pragma GCC unroll 25
  for (int tap = 0; tap < kSize * kSize; ++tap) weights[tap] = Reduction::weight(taps, tap);
  const float* next = x + s.x_pitch;
  for (int i = 0; i < s.count; ++i) {
    const Strip<kSize, kAcross> strip = s.strips[i];
    Floats open[kOpen] = {};
    uint64_t row = -s.down.padding;
    const float* from = x - s.down.padding * x_width + strip.start();
    const auto step = [&]() __attribute__((always_inline)) {
      SPARSE_LAYERS_UNROLL
      for (int o = kOpen - 1; o > 0; --o) open[o] = open[o - 1];
      open[0] = splat(Reduction::kStart);
      SPARSE_LAYERS_UNROLL
      for (int phase = 0; phase < kDown; ++phase, ++row, from += x_width) {
        if (__builtin_expect(row >= height, 0)) continue;
        // The next plane, since strips cross the rows too fast for the hardware prefetcher.
        SPARSE_LAYERS_UNROLL
        for (int a = 0; a < kAcross; ++a, next += kWidth) __builtin_prefetch(next);
        SPARSE_LAYERS_UNROLL
        for (int column = 0; column < kSize; ++column) {
          const Floats inputs = strip.load(from, column, Reduction::kStart);
          SPARSE_LAYERS_UNROLL
          for (int o = 0; o * kDown + phase < kSize; ++o) {
            const int tap = (o * kDown + phase) * kSize + column;
            open[o] = Reduction::add(open[o], inputs, weights[tap]);
          }
        }
      }
    };
    for (int o = 1; o < kOpen; ++o) step();
    for (float *y = corner + i * kWidth, *end = y + s.down.out * y_width; y != end; y += y_width) {
      step();
      Floats sum[] = {open[kOpen - 1] * factors.scale + factors.shift};
      if (kHardSwish) {
        activate<Activation::kHardSwish>(sum);
      } else {
        sum[0] = at_most(at_least(sum[0], low), high);
      }
      strip.store(y, sum[0] * factors.after_scale + factors.after_shift);
    }
  }
}

// Computes the output planes from `first` to `end`, for a square window of an odd size.
template <typename Reduction, int kSize, int kDown, int kAcross>
void slide_planes(const Filter& f, int64_t first, int64_t end) {
  static constexpr float kOne = 1, kZero = 0;
  // Any longer epilogue is left to a second pass.
  const bool finishes = is_piecewise(f.epilogue.activation) && !f.epilogue.residual;
  const Epilogue e =
      finishes ? f.epilogue : Epilogue{&kOne, &kZero, &kOne, &kZero, nullptr, Activation::kNone};
  const auto slide = e.activation == Activation::kHardSwish
                         ? slide_plane<Reduction, kSize, kDown, kAcross, true>
                         : slide_plane<Reduction, kSize, kDown, kAcross, false>;
  const int64_t copies = f.outputs / f.inputs;
  Sliding<kSize, kAcross> s;
  s.down = f.down, s.x_width = f.across.in, s.y_width = f.across.out, s.x_pitch = f.pitches.x;
  s.low = e.activation == Activation::kNone ? -INFINITY : 0;
  s.high = e.activation == Activation::kRelu6 ? 6 : INFINITY;
  for (int64_t left = 0; left < f.across.out; left += s.kMostStrips * kWidth) {
    s.count = std::min<int64_t>(s.kMostStrips, divide_up(f.across.out - left, kWidth));
    for (int i = 0; i < s.count; ++i) s.strips[i] = {f.across, left + i * kWidth};
    for (int64_t plane = first, channel = first % f.outputs; plane < end; ++plane) {
      slide(s, f.x + (copies > 1 ? plane / copies : plane) * f.pitches.x,
            within(f.weights, channel * kSize * kSize), e, finishes ? channel : 0,
            f.y + plane * f.pitches.y + left);
      if (++channel == f.outputs) channel = 0;
    }
  }
  for (; !finishes && first < end; ++first) finish_filtered(f, first, f.y + first * f.pitches.y);
}

using Slider = void (*)(const Filter&, int64_t first, int64_t end);

template <typename Reduction, int kSize>
constexpr Slider kSliders[2][2] = {
    {slide_planes<Reduction, kSize, 1, 1>, slide_planes<Reduction, kSize, 1, 2>},
    {slide_planes<Reduction, kSize, 2, 1>, slide_planes<Reduction, kSize, 2, 2>}};

// Returns the loop for a filter's window, or null if there is none.
inline Slider slider_for(const Filter& f) {
  const int64_t size = f.down.kernel, down = f.down.stride, across = f.across.stride;
  if (f.across.kernel != size || f.down.dilation * f.across.dilation > 1 || down > 2 ||
      across > 2) {
    return nullptr;
  }
  if (!f.weights) return size == 3 && down * across == 4 ? slide_planes<Maximum, 3, 2, 2> : nullptr;
  if (size == 3) return kSliders<WeightedSum, 3>[down - 1][across - 1];
  return size == 5 ? kSliders<WeightedSum, 5>[down - 1][across - 1] : nullptr;
}
