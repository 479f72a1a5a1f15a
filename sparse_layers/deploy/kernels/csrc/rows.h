// Kernels that work along the rows of a matrix. A part of float32.h.

// Returns in every lane the sum of `term(x)` over a row. `term` is given zeros past the row's end.
template <typename Term>
SPARSE_LAYERS_INLINE Floats sum_over(const float* x, int64_t length, Term term) {
  Floats sums[4] = {};
  for (; length >= 4 * kWidth; length -= 4 * kWidth, x += 4 * kWidth) {
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] += term(load(x + i * kWidth));
  }
  for (; length > 0; length -= kWidth, x += kWidth) {
    const int count = std::min<int64_t>(length, kWidth);
    sums[0] += lane_numbers() < count ? term(FirstLanes(count).load(x)) : Floats{};
  }
  Floats sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  SPARSE_LAYERS_UNROLL
  for (int distance = kWidth / 2; distance > 0; distance /= 2) {
    sum += pick(sum, lane_numbers() ^ distance);
  }
  return sum;
}

SPARSE_LAYERS_INLINE Floats mean_of(const float* x, int64_t length) {
  return sum_over(x, length, [&](Floats value) { return value; }) / static_cast<float>(length);
}

void average_rows(const Means& m, int64_t row, int64_t end) {
  for (; row < end; ++row) m.y[row] = mean_of(m.x + row * m.length, m.length)[0];
}

SPARSE_LAYERS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// A score of minus infinity, or far below the largest, gives exactly zero.
void softmax_rows(const Softmax& s, int64_t row, int64_t end) {
  const int64_t length = s.length, whole = length / kWidth * kWidth;
  const FirstLanes tail(length - whole);
  for (; row < end; ++row) {
    const float* x = s.x + row * length;
    float* y = s.y + row * length;
    const Floats last =
        lane_numbers() < static_cast<int>(length - whole) ? tail.load(x + whole) : splat(-INFINITY);
    Floats most = last;
    for (int64_t at = 0; at < whole; at += kWidth) most = larger(most, load(x + at));
    for (int distance = kWidth / 2; distance > 0; distance /= 2) {
      most = larger(most, pick(most, lane_numbers() ^ distance));
    }
    const auto weight = [&](Floats score) __attribute__((always_inline)) {
      const Floats power = (score - most) * kLog2E;
      Floats one[] = {at_least(power, -kMostPower)};
      power_of_two(one);
      return power < -kMostPower ? Floats{} : one[0];
    };
    for (int64_t at = 0; at < whole; at += kWidth) store(y + at, weight(load(x + at)));
    tail.store(y + whole, weight(last));
    const Floats inverse = 1 / sum_over(y, length, [&](Floats value) { return value; });
    for (int64_t at = 0; at < whole; at += kWidth) store(y + at, load(y + at) * inverse);
    tail.store(y + whole, weight(last) * inverse);
  }
}

void normalize_rows(const LayerNorm& given, int64_t row, int64_t end) {
  const LayerNorm n = given;
  for (; row < end; ++row) {
    const float* x = n.x + row * n.length;
    float* y = n.y + row * n.length;
    const Floats mean = mean_of(x, n.length);
    const Floats squares = sum_over(x, n.length, [&](Floats v) { return (v - mean) * (v - mean); });
    const float scale = 1 / std::sqrt(squares[0] / n.length + n.epsilon);
    for_each_vector(
        n.length, [&](int64_t at, const auto& lanes) __attribute__((always_inline)) {
          const Floats normal = (lanes.load(x + at) - mean) * scale;
          lanes.store(y + at, normal * lanes.load(n.gamma + at) + lanes.load(n.beta + at));
        });
  }
}

// Writes `count` outputs of one channel from their sums, which may lie in their place.
template <Activation kActivation>
SPARSE_LAYERS_INLINE void finish_plane(const Epilogue& e, int64_t channel, const float* sums,
                                       const float* residual, int64_t count, float* y) {
  const Factors factors(e, channel, EveryLane());
  for_each_vector(
      count, [&](int64_t at, const auto& lanes) __attribute__((always_inline)) {
        factors.finish<kActivation>(lanes.load(sums + at), within(residual, at), y + at, lanes);
      });
}

// Writes rows `first` to `end` of y, each with one value for each channel.
template <Activation kActivation>
void finish_tokens(const Elementwise job, int64_t first, int64_t end) {
  for (int64_t at = first * job.channels; first < end; ++first, at += job.channels) {
    for_each_vector(
        job.channels, [&](int64_t i, const auto& lanes) __attribute__((always_inline)) {
          Factors(job.epilogue, i, EachLane{lanes})
              .template finish<kActivation>(lanes.load(job.x + at + i),
                                            within(job.epilogue.residual, at + i), job.y + at + i,
                                            lanes);
        });
  }
}

// Applies the epilogue to a range of planes, or of tokens if the channels are last.
void finish_lines(const Elementwise& job, int64_t first, int64_t end) {
  specialised(job.epilogue.activation, [&](auto kind) {
    if (job.inner == 1) return finish_tokens<kind()>(job, first, end);
    for (int64_t at = first * job.inner; first < end; ++first, at += job.inner) {
      finish_plane<kind()>(job.epilogue, first % job.channels, job.x + at,
                           within(job.epilogue.residual, at), job.inner, job.y + at);
    }
  });
}
