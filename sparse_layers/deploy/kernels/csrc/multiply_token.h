// Multiplies panels by a single token, vectorised over the rows of a slice. A part of float32.h.
//
// Each weight is used once, so the kernel is memory-bound. Windows are fastest when reads of a few
// panels are interleaved. Steps are fastest when read sequentially and prefetched far ahead.

constexpr int kStreams = 3;
constexpr int kLaneVectors = kLanes / kWidth;
static_assert(kStreams <= kTileTokens, "each stream has a column of a worker's sums");

// Multiplies a slice's steps by one token, and adds the products to `sum`.
template <int kPairs>
SPARSE_LAYERS_INLINE void multiply_steps(const Slice& slice, const float* block, Floats* sum,
                                         Checksum& checksum) {
  const HeldBlock<kPairs> inputs(block);
  for (const Step *step = slice.parts<Step>(), *end = step + slice.count; step != end; ++step) {
    prefetch_far_ahead(step);
    checksum.add(step, sizeof *step);
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kLaneVectors; ++v) {
      sum[v] += load(step->values + v * kWidth) * inputs.at(step->columns + v * kWidth);
    }
  }
}

// Calls the overload above with the fewest pairs of vectors that hold `reach` columns.
template <int kPairs = kWidth == kLanes ? 2 : 0>
SPARSE_LAYERS_INLINE void multiply_steps(int64_t reach, const Slice& slice, const float* block,
                                         Floats* sum, Checksum& checksum) {
  if constexpr (0 < kPairs && 2 * kPairs * kWidth < kBlockReach) {
    if (reach > 2 * kPairs * kWidth) {
      return multiply_steps<kPairs + (kPairs + 1) / 2>(reach, slice, block, sum, checksum);
    }
  }
  multiply_steps<kPairs>(slice, block, sum, checksum);
}

// Returns the largest column in a slice's steps, plus one.
inline int reach_of(const Slice& slice) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  Bytes most = {};
  for (const Step *step = slice.parts<Step>(), *end = step + slice.count; step != end; ++step) {
    const Bytes columns = load<Bytes>(step->columns);
    most = most < columns ? columns : most;
  }
  uint8_t last = 0;
  for (int lane = 0; lane < kLanes; ++lane) last = std::max<uint8_t>(last, most[lane]);
  return last + 1;
}

// Multiplies one window by its 16 inputs at `x`, and adds the products to `sum`.
SPARSE_LAYERS_INLINE void multiply_window(const Window& window, const float* x, Floats* sum) {
  SPARSE_LAYERS_UNROLL
  for (int i = 0; i < Window::kWeights; ++i) {
    SPARSE_LAYERS_UNROLL
    for (int v = 0; v < kLaneVectors; ++v) {
      const Ints columns = load<Ints>(window.columns + v * kWidth) >> 4 * i;
      Floats picked;
      if constexpr (kWidth >= 8) {
        picked = pick(load(x + i / 4 * 8 / kWidth * kWidth), columns);
      } else {
        for (int lane = 0; lane < kWidth; ++lane) picked[lane] = x[columns[lane] & 15];
      }
      sum[v] += load(window.values[i] + v * kWidth) * picked;
    }
  }
}

// The state of one panel's multiplication, which is interleaved with those of other panels.
struct Stream {
  Panel panel;
  float* sums;
  const Slice* slice = nullptr;  // the current slice, if only some of its windows are done
  uint32_t done = 0;
  Floats partial[kLaneVectors] = {};

  // Multiplies all steps up to the next window, and that window. Returns false if none is left.
  SPARSE_LAYERS_INLINE bool turn(const float* token, int64_t columns, Checksum& checksum) {
    while (!slice) {
      if (!(slice = panel.take(columns))) return false;
      checksum.add(slice, sizeof(Slice));
      if (slice->windowed) break;
      Floats sum[kLaneVectors] = {};
      multiply_steps(reach_of(*slice), *slice, pinned(token + slice->first_column), sum, checksum);
      finish(sum);
    }
    const Window& window = slice->parts<Window>()[done];
    checksum.add(&window, sizeof window);
    Floats sum[kLaneVectors];
    std::memcpy(sum, partial, sizeof sum);
    multiply_window(window, pinned(token + slice->first_column + done * Window::kColumns), sum);
    std::memcpy(partial, sum, sizeof sum);
    if (++done == slice->count) {
      finish(sum);
      std::memset(partial, 0, sizeof partial);
    }
    return true;
  }

  // Adds the current slice's sums to those of its rows, and ends the slice.
  SPARSE_LAYERS_INLINE void finish(const Floats* sum) {
    float lanes[kLanes];
    std::memcpy(lanes, sum, sizeof lanes);
    for (int lane = 0; lane < kLanes; ++lane) sums[slice->rows[lane]] += lanes[lane];
    slice = nullptr, done = 0;
  }
};

// Multiplies `count` panels by one token. The sums of panel i go to `worker.sums + i * kPanelRows`.
void multiply_token(const Panel* panels, int count, int64_t columns, Worker& worker) {
  Stream streams[kStreams];
  for (int i = 0; i < count; ++i) {
    streams[i].panel = panels[i], streams[i].sums = worker.sums + i * kPanelRows;
  }
  Checksum checksum;
  // Stagger the streams, or panels of equal size would all cross a page boundary together.
  for (int i = 0; i < count; ++i) {
    for (int lead = 0; lead < 2 * i; ++lead) streams[i].turn(worker.tile, columns, checksum);
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (int i = 0; i < count; ++i) busy |= streams[i].turn(worker.tile, columns, checksum);
  }
  worker.checksum += checksum.total();
  for (int i = 0; i < count; ++i) worker.malformed |= !streams[i].panel.finished();
}
