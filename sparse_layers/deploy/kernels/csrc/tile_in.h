// Copies a task's activations into a tile: one row of `stride` tokens for each column of the
// weight, with zeros for padding and for tokens past the last. A part of common.h.

constexpr int64_t kOutside = -1;

// The position in x of each token's convolution window.
class Windows {
 public:
  Windows(const Product& p, const Task& task) : p_(p), tokens_(task.tokens) {
    const int64_t plane = p.pitches.x, channel = task.group * p.weight.channels;
    int64_t image = task.first_token / p.pixels(), pixel = task.first_token % p.pixels();
    int64_t row = pixel / p.across.out, column = pixel % p.across.out;
    for (int token = 0; token < tokens_; ++token) {
      origin_[token] = image * plane * p.inputs() + channel * (p.layout.x_last ? 1 : plane);
      top_[token] = row * p.down.stride - p.down.padding;
      left_[token] = column * p.across.stride - p.across.padding;
      if (++column == p.across.out) column = 0, ++row;
      if (row == p.down.out) row = 0, ++image;
    }
  }

  // Writes the offset of each token's first channel at one kernel position, or kOutside.
  void locate(int64_t tap, int count, int64_t* offsets) const {
    const int64_t down = tap / p_.across.kernel * p_.down.dilation;
    const int64_t across = tap % p_.across.kernel * p_.across.dilation;
    const int64_t step = p_.layout.x_last ? p_.inputs() : 1;
    for (int token = 0; token < tokens_; ++token) {
      const int64_t row = top_[token] + down, column = left_[token] + across;
      const bool inside = 0 <= row && row < p_.down.in && 0 <= column && column < p_.across.in;
      offsets[token] = inside ? origin_[token] + (row * p_.across.in + column) * step : kOutside;
    }
    std::fill(offsets + tokens_, offsets + count, kOutside);
  }

 private:
  const Product& p_;
  const int tokens_;
  int64_t origin_[kTileTokens], top_[kTileTokens], left_[kTileTokens];
};

// Copies `x[offsets[token]]` for each token, one float at a time, with zero for kOutside.
inline void copy_singly(const float* x, const int64_t* offsets, int count, float* to) {
  for (int token = 0; token < count; ++token) {
    to[token] = offsets[token] == kOutside ? 0 : x[offsets[token]];
  }
}

// The offsets in x of the first channel, for one vector of tokens.
struct Source {
  Ints inside;            // a mask of the lanes that are inside the input
  int64_t lanes[kWidth];  // offsets; a lane that is outside uses another lane's offset
  int64_t start;          // the offset of one load for all lanes, if they are consecutive
  bool consecutive, empty;

  // Sets all fields from the offsets of kWidth tokens.
  void describe(const int64_t* offsets) {
    int known = 0;
    while (known < kWidth - 1 && offsets[known] == kOutside) ++known;
    start = offsets[known] - known, consecutive = true, empty = offsets[known] == kOutside;
    for (int lane = 0; lane < kWidth; ++lane) {
      const bool outside = offsets[lane] == kOutside;
      inside[lane] = outside ? 0 : -1, lanes[lane] = offsets[outside ? known : lane];
      consecutive = consecutive && (outside || offsets[lane] == start + lane);
    }
  }

  template <size_t... kLane>
  SPARSE_LAYERS_INLINE Floats gather(const float* x, std::index_sequence<kLane...>) const {
    return Floats{x[lanes[kLane]]...};
  }
};

// Fills the tile's rows for one kernel position, from a channels-first input.
inline void copy_channels_first(const Product& p, const int64_t* offsets, int stride, float* to) {
  const int64_t plane = p.pitches.x, channels = p.weight.channels;
  const int64_t last = (p.images * p.inputs() - 1) * plane + p.down.in * p.across.in - kWidth;
  const float* x = p.x;
  const int vectors = stride / kWidth;
  Source sources[kTileVectors];
  for (int v = 0; v < vectors; ++v) sources[v].describe(offsets + v * kWidth);
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int v = 0; v < vectors; ++v, to += kWidth) {
      const Source& source = sources[v];
      const int64_t at = source.start + channel * plane;
      __builtin_prefetch(x + at + 8 * plane);
      Floats values = {};
      if (source.consecutive && 0 <= at && at <= last) {
        values = load(x + at);
      } else if (!source.empty) {
        values = source.gather(x + channel * plane, std::make_index_sequence<kWidth>());
      }
      store(to, (Floats)((Ints)values & source.inside));
    }
  }
}

// The same for a stride of two, as runs of tokens in one row. It may write a vector too many.
inline void copy_alternate(const Product& p, const int64_t* offsets, int stride, float* to) {
  struct Run {
    int64_t from;
    int token;
    FirstLanes low, high;
  } runs[kTileTokens];
  int count = 0;
  for (int token = 0, length; token < stride; token += length) {
    const int64_t from = offsets[token];
    const auto continues = [&](int i) {
      return offsets[token + i] == (from == kOutside ? from : from + 2 * i);
    };
    for (length = 1; length < std::min(kWidth, stride - token) && continues(length);) ++length;
    const int floats = from == kOutside ? 0 : 2 * length - 1;
    runs[count++] = {std::max<int64_t>(from, 0), token, FirstLanes(floats),
                     FirstLanes(floats - kWidth)};
  }
  const int64_t plane = p.pitches.x;
  for (const float *x = p.x, *end = x + p.weight.channels * plane; x != end;
       x += plane, to += stride) {
    for (const Run* run = runs; run != runs + count; ++run) {
      const float* from = x + run->from;
      __builtin_prefetch(from + 4 * plane), __builtin_prefetch(from + 4 * plane + kWidth);
      store(to + run->token, alternate<0>(run->low.load(from), run->high.load(from + kWidth)));
    }
  }
}

// Fills the tile's rows for one kernel position, by transposing a channels-last input.
inline void copy_channels_last(const Product& p, const int64_t* offsets, int stride, float* to) {
  // Copy few channels at a time, so that the rows being filled stay in the first-level cache.
  constexpr int kChunk = 32;
  static const float kZeros[kChunk] = {};
  const int64_t channels = p.weight.channels, whole = channels / 4 * 4;
  for (int64_t first = 0; first < whole; first += kChunk) {
    const int count = std::min<int64_t>(kChunk, whole - first);
    for (int token = 0; token < stride; token += kWidth) {
      const float* from[kWidth];
      for (int i = 0; i < kWidth; ++i) {
        from[i] = offsets[token + i] == kOutside ? kZeros : p.x + offsets[token + i] + first;
        __builtin_prefetch(from[i] + kChunk);
        __builtin_prefetch(from[i] + kChunk + 16);
      }
      for (int c = 0; c < count; c += 4) {
        transpose([&](int i) { return from[i] + c; }, to + (first + c) * stride + token, stride);
      }
    }
  }
  for (int64_t c = whole; c < channels; ++c) copy_singly(p.x + c, offsets, stride, to + c * stride);
}

// Copies the channels of a single token at one kernel position.
inline void copy_one_token(const Product& p, int64_t offset, float* to) {
  const int64_t step = p.layout.x_last ? 1 : p.pitches.x;
  for (int64_t c = 0; c < p.weight.channels; ++c) copy_singly(p.x + c * step, &offset, 1, to + c);
}

// Copies a task's inputs into `tile`, for every kernel position.
inline void fill_tile(const Product& p, const Task& task, int stride, float* tile) {
  const Windows windows(p, task);
  int64_t offsets[kTileTokens];
  for (int64_t tap = 0; tap < p.weight.taps; ++tap, tile += p.weight.channels * stride) {
    windows.locate(tap, stride, offsets);
    if (stride == 1) {
      copy_one_token(p, offsets[0], tile);
    } else if (p.layout.x_last) {
      copy_channels_last(p, offsets, stride, tile);
    } else if (p.across.stride == 2) {
      copy_alternate(p, offsets, stride, tile);
    } else {
      copy_channels_first(p, offsets, stride, tile);
    }
  }
}
