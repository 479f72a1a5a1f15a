// Multiplies an int8 panel by a single token, straight from the packed weight. A part of int8.h.

// Multiplies a slice by one token, vectorised over its rows. The block of inputs is held in kPairs
// pairs of vectors. If kPairs is 0, each quad's input is loaded from memory.
template <int kPairs, typename Part>
SPARSE_LAYERS_INLINE void multiply_quad_steps(const QuadSlice& slice, const float* block, Bits* sum,
                                              Checksum& checksum) {
  const HeldBlock<kPairs> inputs(block);
  const Part* steps = slice.parts<Part>();
  for (int i = 0, count = slice.counts[0]; i < count; ++i) {
    prefetch_far_ahead(steps + i);
    checksum.add(steps + i, sizeof(Part));
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kLanes / kWidth; ++v) {
      Bits x;
      if constexpr (std::is_same_v<Part, DenseStep>) {
        x = Bits{} + load<uint32_t>(block + i);
      } else {
        x = (Bits)inputs.at(steps[i].columns + v * kWidth);
      }
      // A separate addition has a shorter latency than the dot product.
      sum[v] += dot(Bits{}, x, load<Bits>(steps[i].values + v * kWidth));
    }
  }
}

// Multiplies a panel by one token, into the worker's sums. This is memory-bound.
void multiply_quad_token(Panel panel, const PackedWeight& weight, Worker& worker) {
  constexpr int kPairs = kWidth == kLanes ? 2 : 0;
  uint32_t sums[kPanelRows] = {};
  Checksum checksum;
  while (const QuadSlice* slice = panel.take<QuadSlice>(weight.columns())) {
    const float* block = pinned(worker.tile + slice->first_column);
    Bits sum[kLanes / kWidth] = {};
    checksum.add(slice, sizeof *slice);
    if (slice->is_dense) {
      multiply_quad_steps<0, DenseStep>(*slice, block, sum, checksum);
    } else if (weight.block_columns <= 2 * kPairs * kWidth) {
      multiply_quad_steps<kPairs, QuadStep>(*slice, block, sum, checksum);
    } else if (weight.block_columns <= 4 * kPairs * kWidth) {
      multiply_quad_steps<2 * kPairs, QuadStep>(*slice, block, sum, checksum);
    } else {
      multiply_quad_steps<0, QuadStep>(*slice, block, sum, checksum);
    }
    uint32_t lanes[kLanes];
    std::memcpy(lanes, sum, sizeof lanes);
    for (int lane = 0; lane < kLanes; ++lane) sums[slice->rows[lane]] += lanes[lane];
  }
  std::memcpy(worker.sums, sums, sizeof sums);
  worker.checksum += checksum.total();
  worker.malformed |= !panel.finished();
}
