// Fills a task's int8 tile: one row of `stride` tokens for each quad of the weight. A pointwise
// layer quantises each token here. Any other layer unfolds its quantised images. A part of int8.h.

SPARSE_LAYERS_INLINE void record(const Quantizer& q, int token, QuantizedTokens& tokens) {
  tokens.steps[token] = q.step, tokens.zeros[token] = q.zero;
}

// Quantises `count` tokens that are contiguous in each channel. Channels are `pitch` apart.
template <int kVectors>
void quantize_channels_first(const float* x, int64_t pitch, int64_t channels, int count,
                             float* tile, QuantizedTokens& tokens) {
  const FirstLanes tail(count - (kVectors - 1) * kWidth);
  const auto read = [&](const float* row, int v) __attribute__((always_inline)) {
    return v < kVectors - 1 ? load(row + v * kWidth) : tail.load(row + v * kWidth);
  };
  Range ranges[kVectors];
  for (const float *row = x, *end = x + channels * pitch; row != end; row += pitch) {
    // Channels are too far apart for the hardware prefetcher.
    prefetch(row + 12 * pitch, kVectors * kWidth);
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kVectors; ++v) ranges[v].add(read(row, v));
  }
  Quantizers q[kVectors];
  SPARSE_LAYERS_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    q[v] = ranges[v].quantizers();
    store(tokens.steps + v * kWidth, q[v].step);
    std::memcpy(tokens.zeros + v * kWidth, &q[v].zero, sizeof(Bits));
  }
  for (int64_t channel = 0; channel < channels; channel += 4, tile += kVectors * kWidth) {
    const float* rows[4];
    // A channel past the last has zero weights, so any values will do.
    for (int i = 0; i < 4; ++i) rows[i] = x + std::min(channel + i, channels - 1) * pitch;
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats four[] = {read(rows[0], v), read(rows[1], v), read(rows[2], v),
                             read(rows[3], v)};
      store(tile + v * kWidth, (Floats)quad_of(four, q[v].inverse, q[v].zero));
    }
  }
}

// Quantises each token's row of channels, and transposes the quads into the tile.
inline void quantize_channels_last(const Product& p, const Task& task, int stride, Worker& worker,
                                   QuantizedTokens& tokens) {
  const int64_t quads = p.weight.quads(), pitch = round_up(quads, kWidth) + kWidth;
  int64_t offsets[kTileTokens];
  Windows(p, task).locate(0, stride, offsets);
  const auto quantize = [&](int token, float* to) {
    const bool outside = offsets[token] == kOutside;
    // The step 0 makes the sums of a token in the padding zero, whatever its bytes are.
    record(outside ? Quantizer{} : quantize_row(p.x + offsets[token], p.weight.channels, to), token,
           tokens);
  };
  if (stride == 1) return quantize(0, worker.tile);
  for (int first = 0; first < stride; first += kWidth) {
    for (int i = 0; i < kWidth; ++i) quantize(first + i, worker.spare + i * pitch);
    for (int64_t quad = 0; quad < quads; quad += 4) {
      const float* from = worker.spare + quad;
      transpose([&](int i) { return from + i * pitch; }, worker.tile + quad * stride + first,
                stride);
    }
  }
}

// One vector of tokens, as runs of lanes whose windows start at consecutive places in a plane.
struct Runs {
  int count = 0;
  int64_t starts[kWidth];  // where lane 0 would be, if the run began there
  int first_lanes[kWidth];

  void add(int lane, int64_t place) {
    if (count > 0 && starts[count - 1] + lane == place) return;
    starts[count] = place - lane, first_lanes[count++] = lane;
  }

  // Copies every column of these tokens. kCount is the number of runs, or 0 for any number.
  template <int kCount>
  SPARSE_LAYERS_INLINE void unfold(const PackedWeight& weight, const QuantizedImages& images,
                                   int stride, float* to) const {
    const int runs = kCount ? kCount : count;
    Ints masks[kCount ? kCount : kWidth];
    int64_t from[kCount ? kCount : kWidth];
    for (int r = 0; r < runs; ++r) masks[r] = lane_numbers() >= first_lanes[r], from[r] = starts[r];
    const int64_t quads = weight.quads(), taps = weight.taps, plane = images.plane.size;
    const int64_t* tap_offsets = images.tap_offsets;
    const float* planes = images.quads;
    for (int64_t quad = 0; quad < quads; ++quad, planes += plane, to += stride) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float* x = planes + tap_offsets[tap];
        Ints words = load<Ints>(x + from[0]);
        for (int r = 1; r < runs; ++r) words ^= (words ^ load<Ints>(x + from[r])) & masks[r];
        store(to + tap * quads * stride, (Floats)words);
      }
    }
  }
};

// Copies the windows of a task's tokens from the quantised images.
inline void unfold_images(const Product& p, const Task& task, int stride, Worker& worker,
                          QuantizedTokens& tokens) {
  const QuantizedImages& images = *worker.images;
  const int64_t pixel = task.first_token % p.pixels(),
                part_size = p.weight.quads() * images.plane.size;
  int64_t part = task.first_token / p.pixels() * p.weight.groups + task.group;
  int64_t row = pixel / p.across.out, column = pixel % p.across.out;
  for (int first = 0; first < stride; first += kWidth) {
    Runs runs;
    for (int lane = 0; lane < std::min(kWidth, task.tokens - first); ++lane) {
      runs.add(lane, part * part_size + row * p.down.stride * images.plane.pitch + column);
      record(images.quantizers[part], first + lane, tokens);
      if (++column == p.across.out) column = 0, ++row;
      if (row == p.down.out) row = 0, part += p.weight.groups;
    }
    float* to = worker.tile + first;
    if (runs.count == 1) {
      runs.unfold<1>(p.weight, images, stride, to);
    } else if (runs.count == 2) {
      runs.unfold<2>(p.weight, images, stride, to);
    } else if (runs.count == 3) {
      runs.unfold<3>(p.weight, images, stride, to);
    } else {
      runs.unfold<0>(p.weight, images, stride, to);
    }
  }
}

// Fills the worker's tile, and records how each token was quantised.
inline void fill_quads(const Product& p, const Task& task, int stride, Worker& worker,
                       QuantizedTokens& tokens) {
  if (worker.images) return unfold_images(p, task, stride, worker, tokens);
  if (p.layout.x_last) return quantize_channels_last(p, task, stride, worker, tokens);
  const int64_t image = task.first_token / p.pixels(), pixel = task.first_token % p.pixels();
  const auto is_plain = [](const Axis& a) { return a.stride == 1 && a.in == a.out; };
  const float* x = worker.spare;
  int64_t pitch = stride;
  if (is_plain(p.down) && is_plain(p.across) && pixel + task.tokens <= p.pixels()) {
    pitch = p.pitches.x;
    x = p.x + (image * p.inputs() + task.group * p.weight.channels) * pitch + pixel;
  } else {
    fill_tile(p, task, stride, worker.spare);
  }
  with_vectors<kQuadVectors>(stride / kWidth, [&](auto count) {
    quantize_channels_first<count()>(x, pitch, p.weight.channels, task.tokens, worker.tile, tokens);
  });
}
