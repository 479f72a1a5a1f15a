// Reading a single token's inputs for the 16 rows of a step. A part of common.h.

// A single token uses each weight once, so its weights must be prefetched far ahead.
template <typename Part>
SPARSE_LAYERS_INLINE void prefetch_far_ahead(const Part* step) {
  const char* ahead = reinterpret_cast<const char*>(step) + 8192;
  __builtin_prefetch(ahead);
  if (sizeof(Part) > kCacheLine) __builtin_prefetch(ahead + sizeof(Part) / 2);
}

// Returns `from[columns[lane]]` in each lane.
template <size_t... kLane>
SPARSE_LAYERS_INLINE Floats gather(const float* from, const uint8_t* columns,
                                   std::index_sequence<kLane...>) {
  // One load reads two columns, as loads are the bottleneck. The gather instruction is slower.
  return Floats{from[size_t{load<uint16_t>(columns + kLane / 2 * 2)} >> kLane % 2 * 8 & 255]...};
}

// Converts one-byte columns to a vector of 32-bit integers.
template <size_t... kLane>
SPARSE_LAYERS_INLINE Ints widened(const uint8_t* columns, std::index_sequence<kLane...>) {
  return Ints{columns[kLane]...};
}

// A block of a token's inputs, held in kPairs pairs of vectors. If kPairs is 0, each input is
// loaded from memory instead.
template <int kPairs, typename Vector = Floats>
class HeldBlock {
 public:
  SPARSE_LAYERS_INLINE explicit HeldBlock(const float* block) : block_(block) {
    SPARSE_LAYERS_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) held_[i] = load(block + i * kWidth);
  }

  // Returns the inputs at kWidth one-byte columns.
  SPARSE_LAYERS_INLINE Vector at(const uint8_t* bytes) const {
    if constexpr (kPairs == 0) {
      return gather(block_, bytes, kEachLane);
    } else {
      const Ints columns = widened(bytes, kEachLane);
      Vector x = pick(held_[0], held_[1], columns);
      SPARSE_LAYERS_UNROLL
      for (int i = 2; i < 2 * kPairs; i += 2) {
        x = columns < i * kWidth ? x : pick(held_[i], held_[i + 1], columns);
      }
      return x;
    }
  }

 private:
  const float* block_;
  Vector held_[2 * kPairs + 1];
};
