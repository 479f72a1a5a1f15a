// Depthwise convolution and max pooling with any window, on a padded copy. A part of float32.h.

// Reduces the windows of one padded plane. The kernel's rows are taken kHeight at a time, and
// output rows share their loads. 1 suits any kernel, stride and dilation.
template <typename Reduction, int kHeight>
void reduce_windows(const FilterBuffers& buffers, const float* padded, const float* weights,
                    float* sums) {
  constexpr int kRows = FilterBuffers::kRows;
  const Axis down = buffers.plane.down, across = buffers.plane.across;
  const int64_t pitch = buffers.plane.pitch * (kHeight == 1 ? down.stride : 1);
  const int64_t taps = down.kernel / kHeight * across.kernel, *offsets = buffers.tap_offsets;
  for (int64_t row = 0; row < down.out; row += kRows) {
    // From right to left, since a row's last vector runs on into the next row.
    for (int64_t column = (across.out - 1) / kWidth * kWidth; column >= 0; column -= kWidth) {
      Floats sum[kRows];
      for (Floats& each : sum) each = splat(Reduction::kStart);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const float* x = padded + row * pitch + column + offsets[tap];
        Floats w[kHeight];
        SPARSE_LAYERS_UNROLL
        for (int k = 0; k < kHeight; ++k)
          w[k] = Reduction::weight(weights, tap + k * across.kernel);
        SPARSE_LAYERS_UNROLL
        for (int i = 0; i < kRows - 1 + kHeight; ++i, x += pitch) {
          const Floats values = unfused(load(x));  // or GCC loads it again for each use
          SPARSE_LAYERS_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const int k = i - r;
            if (0 <= k && k < kHeight) sum[r] = Reduction::add(sum[r], values, w[k]);
          }
        }
      }
      SPARSE_LAYERS_UNROLL
      for (int r = 0; r < kRows; ++r) store(sums + (row + r) * across.out + column, sum[r]);
    }
  }
}

template <typename Reduction>
auto reducer_for(const Axis& down) {
  const bool is_large = down.kernel == 7 && down.stride == 1 && down.dilation == 1;
  return is_large ? reduce_windows<Reduction, 7> : reduce_windows<Reduction, 1>;
}

// Computes the output planes from `first` to `end`, a batch at a time.
void filter_planes(const Filter& f, int64_t first, int64_t end, const FilterBuffers& buffers) {
  if (const auto slide = slider_for(f)) return slide(f, first, end);
  const PaddedPlane& plane = buffers.plane;
  const int64_t taps = f.down.kernel * f.across.kernel, copies = f.outputs / f.inputs;
  const auto reduce = f.weights ? reducer_for<WeightedSum>(f.down) : reducer_for<Maximum>(f.down);
  fill(buffers.padded, buffers.batch * plane.size + kSlack,
       splat(f.weights ? WeightedSum::kStart : Maximum::kStart));
  for (int64_t count, channel = first % f.outputs; first < end; first += count) {
    count = std::min(copies == 1 ? buffers.batch : 1, end - first);
    pad_planes(plane, f.x + first / copies * f.pitches.x, count, f.pitches.x, buffers.padded);
    for (int64_t i = 0; i < count; ++i) {
      reduce(buffers, buffers.padded + i * plane.size, within(f.weights, channel * taps),
             buffers.sums);
      finish_filtered(f, first + i, buffers.sums);
      if (++channel == f.outputs) channel = 0;
    }
  }
}
