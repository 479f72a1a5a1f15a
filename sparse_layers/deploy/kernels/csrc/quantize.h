// Quantising activations to bytes, with a scale and a zero point that fit their range. Every path
// gives the same bytes. A part of int8.h.

constexpr uint32_t kRounderBits = 0x4B400000;

// Returns round(x * inverse) + kRounderBits, with ties to even.
SPARSE_LAYERS_INLINE Bits rounded(Floats x, Floats inverse) {
  return (Bits)(unfused(x * inverse) + kRounder);
}

// A Quantizer for each lane.
struct Quantizers {
  Floats step, inverse;
  Bits zero;

  Quantizer first() const { return {step[0], inverse[0], static_cast<int32_t>(zero[0])}; }
};

// The range of each lane's values, which includes zero. Floats are compared as integers, so that a
// NaN counts as the largest of its sign.
struct Range {
  Ints highest = {};
  Bits lowest = {};  // the sign bit puts negative floats above all others

  SPARSE_LAYERS_INLINE void add(Floats x) {
    highest = highest < (Ints)x ? (Ints)x : highest;
    lowest = lowest < (Bits)x ? (Bits)x : lowest;
  }

  // Adds `count` contiguous values, spread over the lanes.
  SPARSE_LAYERS_INLINE void add(const float* x, int64_t count) {
    Range other;  // halves the chain of dependent comparisons
    for (; count >= 2 * kWidth; count -= 2 * kWidth, x += 2 * kWidth) {
      add(load(x)), other.add(load(x + kWidth));
    }
    for (; count > 0; count -= kWidth, x += kWidth) add(FirstLanes(count).load(x));
    add((Floats)other.highest), add((Floats)other.lowest);
  }

  // Gives every lane the range of all lanes.
  SPARSE_LAYERS_INLINE void merge_lanes() {
    SPARSE_LAYERS_UNROLL
    for (int distance = kWidth / 2; distance > 0; distance /= 2) {
      const Floats high = pick((Floats)highest, lane_numbers() ^ distance);
      const Floats low = pick((Floats)lowest, lane_numbers() ^ distance);
      add(high), add(low);
    }
  }

  // 253 steps span the range, so that with both ends rounded outwards the bytes lie in [0, 254].
  // A range with an infinity or a NaN gets the step NaN, which makes its outputs NaN.
  SPARSE_LAYERS_INLINE Quantizers quantizers() const {
    const Floats below = (Floats)((Ints)lowest < 0 ? lowest & 0x7FFFFFFF : Bits{});
    const Floats span = unfused(0.5f * (Floats)highest) + unfused(0.5f * below);
    const Floats step = at_least(span * (2.f / 253), 1e-37f), inverse = 1 / step;
    const Ints is_finite = span < INFINITY;
    return {is_finite ? step : splat(NAN), inverse,
            is_finite ? rounded(below, inverse) - kRounderBits : Bits{}};
  }
};

// Returns one quad for each lane, from a vector of each of its four channels.
SPARSE_LAYERS_INLINE Bits quad_of(const Floats* x, Floats inverse, Bits zero) {
  const Bits sum = rounded(x[0], inverse) + (rounded(x[1], inverse) << 8) +
                   (rounded(x[2], inverse) << 16) + (rounded(x[3], inverse) << 24);
  return sum + (zero - kRounderBits) * 0x01010101;
}

// Quantises `count` contiguous floats with a range of their own, and writes whole vectors of quads.
SPARSE_LAYERS_INLINE Quantizer quantize_row(const float* x, int64_t count, float* quads) {
  Range range;
  range.add(x, count);
  range.merge_lanes();
  const Quantizers q = range.quantizers();
  const auto write = [&](auto read) __attribute__((always_inline)) {
    Bits parts[4];
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < 4; ++i) parts[i] = rounded(read(i), q.inverse) + (q.zero - kRounderBits);
    store(quads, (Floats)narrowed(parts));
  };
  for (; count >= 4 * kWidth; count -= 4 * kWidth, x += 4 * kWidth, quads += kWidth) {
    write([&](int i) { return load(x + i * kWidth); });
  }
  if (count > 0) write([&](int i) { return FirstLanes(count - i * kWidth).load(x + i * kWidth); });
  return q.first();
}

// Returns the Quantizer for one group of one image.
Quantizer measure_image(const Product& p, int64_t part) {
  const int64_t pixels = p.down.in * p.across.in, channels = p.weight.channels;
  Range range;
  if (p.layout.x_last && p.weight.groups > 1) {
    const int64_t image = part / p.weight.groups, group = part % p.weight.groups;
    const float* x = p.x + image * pixels * p.inputs() + group * channels;
    for (int64_t pixel = 0; pixel < pixels; ++pixel) range.add(x + pixel * p.inputs(), channels);
  } else if (p.pitches.x == pixels) {
    range.add(p.x + part * channels * pixels, channels * pixels);
  } else {
    for (int64_t i = 0; i < channels; ++i)
      range.add(p.x + (part * channels + i) * p.pitches.x, pixels);
  }
  range.merge_lanes();
  return range.quantizers().first();
}

// Quantises four channels of one image into their padded plane. `spare` holds a plane and slack.
void quantize_plane(const Product& p, const QuantizedImages& images, int64_t part, int64_t quad,
                    float* spare) {
  const int64_t pixels = p.down.in * p.across.in, channels = p.weight.channels;
  const int64_t image = part / p.weight.groups, first = part % p.weight.groups * channels;
  const int64_t pixel_step = p.layout.x_last ? p.inputs() : 1;
  const float* planes[4];
  for (int i = 0; i < 4; ++i) {
    // A channel past the last has zero weights, so any values will do.
    const int64_t channel = first + std::min(4 * quad + i, channels - 1);
    planes[i] =
        p.x + image * p.pitches.x * p.inputs() + channel * (p.layout.x_last ? 1 : p.pitches.x);
  }
  const Floats inverse = splat(images.quantizers[part].inverse);
  const Bits zero = Bits{} + static_cast<uint32_t>(images.quantizers[part].zero);
  for (int64_t pixel = 0; pixel < pixels; pixel += kWidth) {
    const FirstLanes lanes(pixels - pixel);
    Floats x[4];
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = lanes.load(planes[i] + pixel * pixel_step, pixel_step);
    store(spare + pixel, (Floats)quad_of(x, inverse, zero));
  }
  float* padded = images.quads + (part * p.weight.quads() + quad) * images.plane.size;
  fill(padded, images.plane.size, (Floats)(zero * 0x01010101));
  pad_planes(images.plane, spare, 1, pixels, padded);
}
