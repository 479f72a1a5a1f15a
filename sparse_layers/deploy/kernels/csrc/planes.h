// Copies planes into the layout of a PaddedPlane. A part of common.h.

// Writes `count` copies of a value that fills every lane.
SPARSE_LAYERS_INLINE void fill(float* to, int64_t count, Floats value) {
  for (; count >= kWidth; count -= kWidth, to += kWidth) store(to, value);
  FirstLanes(count).store(to, value);
}

// Copies `count` planes, `x_pitch` apart, into their padded forms, and leaves the padding as it is.
inline void pad_planes(const PaddedPlane& plane, const float* x, int64_t count, int64_t x_pitch,
                       float* padded) {
  const int64_t width = plane.across.in, height = plane.down.in, left = plane.across.padding;
  const int64_t pitch = plane.pitch, size = plane.size;
  const auto for_each_row = [&](auto copy) __attribute__((always_inline)) {
    float* first = padded + plane.down.padding * pitch;
    for (int64_t i = 0; i < count; ++i, first += size, x += x_pitch) {
      for (int64_t row = 0; row < height; ++row) copy(x + row * width, first + row * pitch);
    }
  };
  if (plane.across.stride == 1) {
    const int64_t whole = (width - 1) / kWidth * kWidth;
    const FirstLanes tail(width - whole);
    for_each_row([&](const float* from, float* to) {
      for (int64_t at = 0; at < whole; at += kWidth) store(to + left + at, load(from + at));
      tail.store(to + left + whole, tail.load(from + whole));
    });
  } else if (plane.across.stride == 2) {
    const int64_t even = plane.place(left), odd = plane.place(left + 1);
    const int64_t whole = (width - 1) / (2 * kWidth) * kWidth, rest = width - 2 * whole;
    const FirstLanes low(rest), high(rest - kWidth), evens((rest + 1) / 2), odds(rest / 2);
    for_each_row([&](const float* from, float* to) {
      for (int64_t at = 0; at < whole; at += kWidth) {
        const Floats a = load(from + 2 * at), b = load(from + 2 * at + kWidth);
        store(to + even + at, alternate<0>(a, b)), store(to + odd + at, alternate<1>(a, b));
      }
      const Floats a = low.load(from + 2 * whole), b = high.load(from + 2 * whole + kWidth);
      evens.store(to + even + whole, alternate<0>(a, b));
      odds.store(to + odd + whole, alternate<1>(a, b));
    });
  } else {
    const int64_t stride = plane.across.stride;
    for_each_row([&](const float* from, float* to) {
      for (int64_t phase = 0; phase < stride; ++phase) {
        float* next = to + plane.place(left + phase);
        for (int64_t at = phase; at < width; at += stride) *next++ = from[at];
      }
    });
  }
}
