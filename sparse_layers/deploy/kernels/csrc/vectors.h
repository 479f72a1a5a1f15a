// Vectors of kWidth floats, in the extension that GCC and Clang share. A part of common.h.

#define SPARSE_LAYERS_INLINE inline __attribute__((always_inline))
#define SPARSE_LAYERS_UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Bits __attribute__((vector_size(4 * kWidth)));
typedef uint64_t Words __attribute__((vector_size(4 * kWidth)));

template <typename Vector = Floats>
SPARSE_LAYERS_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
SPARSE_LAYERS_INLINE void store(float* to, Vector vector) {
  typedef Vector Unaligned __attribute__((aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

// Returns `pointer`, with its origin hidden from the optimiser. Otherwise GCC keeps a register for
// each offset from it, or addresses with two registers, which Intel's cores split into two uops.
template <typename T>
SPARSE_LAYERS_INLINE T* pinned(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

SPARSE_LAYERS_INLINE Floats splat(float value) { return value - Floats{}; }

// Returns `vector`, so that the optimiser cannot merge what made it into what uses it.
SPARSE_LAYERS_INLINE Floats unfused(Floats vector) {
#if defined(SPARSE_LAYERS_AVX512) || defined(SPARSE_LAYERS_AVX2)
  asm("" : "+v"(vector));
#elif defined(__aarch64__)
  asm("" : "+w"(vector));
#elif !defined(__x86_64__) || defined(__FMA__)
  asm("" : "+m"(vector));
#endif
  return vector;
}

// Calls `job` with `vectors`, from 1 to kTileVectors, as a compile-time constant.
template <int kVectors = kTileVectors, typename Job>
SPARSE_LAYERS_INLINE void with_vectors(int vectors, Job job) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_vectors<kVectors - 1>(vectors, job);
  }
  job(std::integral_constant<int, kVectors>());
}

constexpr auto kEachLane = std::make_index_sequence<kWidth>();

template <size_t... kLane>
SPARSE_LAYERS_INLINE Ints lane_numbers(std::index_sequence<kLane...>) {
  return Ints{kLane...};
}
SPARSE_LAYERS_INLINE Ints lane_numbers() { return lane_numbers(kEachLane); }

SPARSE_LAYERS_INLINE Floats to_floats(Ints integers) {
#if defined(__clang__) || __GNUC__ >= 9
  return __builtin_convertvector(integers, Floats);
#else
  Floats floats;
  for (int lane = 0; lane < kWidth; ++lane) floats[lane] = integers[lane];
  return floats;
#endif
}

// Returns every other lane of `low` followed by `high`, from lane kFirst on.
template <int kFirst, size_t... kLane>
SPARSE_LAYERS_INLINE Floats alternate(Floats low, Floats high, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(low, high, Ints{(2 * kLane + kFirst)...});
#endif
}
template <int kFirst>
SPARSE_LAYERS_INLINE Floats alternate(Floats low, Floats high) {
  return alternate<kFirst>(low, high, kEachLane);
}

// Loads and stores that touch only the first `count` lanes, which may be none or all. A load gives
// zeros in the others.
class FirstLanes {
 public:
  FirstLanes() = default;
  SPARSE_LAYERS_INLINE explicit FirstLanes(int64_t count)
      : count_(std::clamp<int64_t>(count, 0, kWidth)) {}

  SPARSE_LAYERS_INLINE Floats load(const float* from) const {
#if defined(SPARSE_LAYERS_AVX512)
    return _mm512_maskz_loadu_ps((1 << count_) - 1, from);
#elif defined(SPARSE_LAYERS_AVX2)
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < count_));
#else
    return count_ == kWidth ? sparse_layers::load(from) : gather(from, 1);
#endif
  }

  // Loads values that are `step` apart.
  SPARSE_LAYERS_INLINE Floats load(const float* from, int64_t step) const {
    return step == 1 ? load(from) : gather(from, step);
  }

  SPARSE_LAYERS_INLINE void store(float* to, Floats vector) const {
#if defined(SPARSE_LAYERS_AVX512)
    _mm512_mask_storeu_ps(to, (1 << count_) - 1, vector);
#elif defined(SPARSE_LAYERS_AVX2)
    // In pieces, since AMD's cores are slow at AVX2's masked store.
    if (count_ == kWidth) return sparse_layers::store(to, vector);
    __m128 rest = _mm256_castps256_ps128(vector);
    if (count_ & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(vector, 1), to += 4;
    if (count_ & 2) std::memcpy(to, &rest, 8), rest = _mm_movehl_ps(rest, rest), to += 2;
    if (count_ & 1) _mm_store_ss(to, rest);
#else
    for (int lane = 0; lane < count_; ++lane) to[lane] = vector[lane];
#endif
  }

 private:
  SPARSE_LAYERS_INLINE Floats gather(const float* from, int64_t step) const {
    float values[kWidth] = {};
    for (int lane = 0; lane < count_; ++lane) values[lane] = from[lane * step];
    return sparse_layers::load(values);
  }

  int count_;
};

// A load that touches only the lanes from `first` to `end`, and gives `other` in the rest.
class LaneRange {
 public:
  LaneRange() = default;
  SPARSE_LAYERS_INLINE LaneRange(int64_t first, int64_t end) {
    const int low = std::clamp<int64_t>(first, 0, kWidth),
              high = std::clamp<int64_t>(end, low, kWidth);
#ifdef SPARSE_LAYERS_AVX2
    mask_ = (lane_numbers() >= low) & (lane_numbers() < high);
#else
    mask_ = (1 << high) - (1 << low);
#endif
  }

  SPARSE_LAYERS_INLINE Floats load(const float* from, float other) const {
#if defined(SPARSE_LAYERS_AVX512)
    return _mm512_mask_loadu_ps(splat(other), mask_, from);
#elif defined(SPARSE_LAYERS_AVX2)
    const Floats inside = _mm256_maskload_ps(from, (__m256i)mask_);
    return other == 0 ? inside : _mm256_blendv_ps(splat(other), inside, (__m256)mask_);
#else
    if (mask_ == (1 << kWidth) - 1) return sparse_layers::load(from);
    Floats values = splat(other);
    for (int lane = 0; lane < kWidth; ++lane) {
      if (mask_ >> lane & 1) values[lane] = from[lane];
    }
    return values;
#endif
  }

 private:
#ifdef SPARSE_LAYERS_AVX2
  Ints mask_;
#else
  uint16_t mask_;
#endif
};

// The counterpart of FirstLanes for a whole vector.
struct AllLanes {
  SPARSE_LAYERS_INLINE Floats load(const float* from) const { return sparse_layers::load(from); }
  SPARSE_LAYERS_INLINE void store(float* to, Floats x) const { sparse_layers::store(to, x); }
};

// Prefetches the cache lines of `count` floats, but for one that they share with those before.
SPARSE_LAYERS_INLINE void prefetch(const float* first, int count) {
  for (int at = 0; at < count; at += kLineFloats) __builtin_prefetch(first + at + kLineFloats - 1);
}

// Each lane of the result is `from[index % kWidth]`.
template <typename Vector>
SPARSE_LAYERS_INLINE Vector pick(Vector from, Ints indices) {
#if defined(__clang__) && defined(__x86_64__)
  if constexpr (sizeof from == 64) return __builtin_ia32_permvarsf512(from, indices);
  if constexpr (sizeof from == 32) return __builtin_ia32_permvarsf256(from, indices);
#endif
#ifdef __clang__
  Vector picked;
  for (int lane = 0; lane < kWidth; ++lane) picked[lane] = from[indices[lane] & (kWidth - 1)];
  return picked;
#else
  return __builtin_shuffle(from, indices);
#endif
}

// Picks lanes by index from `low` followed by `high`. Only AVX-512 has an instruction for this.
template <typename Vector>
SPARSE_LAYERS_INLINE Vector pick(Vector low, Vector high, Ints indices) {
#if defined(__clang__) && defined(__x86_64__)
  return __builtin_ia32_vpermi2varps512(low, indices, high);
#elif defined(__clang__)
  return (indices & kWidth) == 0 ? pick(low, indices) : pick(high, indices);
#else
  return __builtin_shuffle(low, high, indices);
#endif
}

// Broadcasts `values[index]`, one of kCount contiguous 32-bit words, to all lanes of a vector.
template <int kCount, typename Word>
SPARSE_LAYERS_INLINE Floats splat_one_of(const Word* values, int index) {
#ifdef SPARSE_LAYERS_AVX512
  // Loads are the bottleneck, so one load reads all four. Compilers would emit four loads.
  if constexpr (kCount == 4) {
    Floats four;
    asm("vbroadcastf32x4 %1, %0" : "=v"(four) : "m"(*reinterpret_cast<const Word(*)[4]>(values)));
    return pick(four, Ints{0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12} + index);
  }
#endif
  return (Floats)(Bits{} + load<uint32_t>(values + index));
}

// Loads four floats from `row(first)`, and from every fourth row after it.
template <typename Row>
SPARSE_LAYERS_INLINE Floats strip(Row row, int first) {
#ifdef SPARSE_LAYERS_AVX512
  const auto quad = [&](int i) { return reinterpret_cast<const float(*)[4]>(row(first + 4 * i)); };
  Floats quads;
  asm("vbroadcastf32x4 %1, %0; vinsertf32x4 $1, %2, %0, %0; vinsertf32x4 $2, %3, %0, %0;"
      "vinsertf32x4 $3, %4, %0, %0"
      : "=v"(quads)
      : "m"(*quad(0)), "m"(*quad(1)), "m"(*quad(2)), "m"(*quad(3)));
  return quads;
#elif defined(SPARSE_LAYERS_AVX2)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(row(first))),
                              _mm_loadu_ps(row(first + 4)), 1);
#else
  float quads[kWidth];
  for (int i = 0; i < kWidth; i += 4) std::memcpy(quads + i, row(first + i), 4 * sizeof(float));
  return load(quads);
#endif
}

// Within each four lanes, takes runs of kRun from `a` and `b` in turn, starting at lane kFirst.
template <int kRun, int kFirst, size_t... kLane>
SPARSE_LAYERS_INLINE Floats mix(Floats a, Floats b, std::index_sequence<kLane...>) {
#define SPARSE_LAYERS_SOURCE \
  (kLane / 4 * 4 + kFirst + (kRun == 1 ? kLane % 4 / 2 : kLane % 2) + kLane / kRun % 2 * kWidth)
#ifdef __clang__
  return __builtin_shufflevector(a, b, SPARSE_LAYERS_SOURCE...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){SPARSE_LAYERS_SOURCE...});
#endif
}

// Turns kWidth rows of four floats into four vectors.
template <typename Row>
SPARSE_LAYERS_INLINE void transpose(Row row, Floats (&four)[4]) {
  const Floats a = strip(row, 0), b = strip(row, 1), c = strip(row, 2), d = strip(row, 3);
  const Floats ab_low = mix<1, 0>(a, b, kEachLane), ab_high = mix<1, 2>(a, b, kEachLane);
  const Floats cd_low = mix<1, 0>(c, d, kEachLane), cd_high = mix<1, 2>(c, d, kEachLane);
  four[0] = mix<2, 0>(ab_low, cd_low, kEachLane), four[1] = mix<2, 2>(ab_low, cd_low, kEachLane);
  four[2] = mix<2, 0>(ab_high, cd_high, kEachLane);
  four[3] = mix<2, 2>(ab_high, cd_high, kEachLane);
}

// Writes those four vectors `stride` apart.
template <typename Row>
SPARSE_LAYERS_INLINE void transpose(Row row, float* to, int64_t stride) {
  Floats four[4];
  transpose(row, four);
  SPARSE_LAYERS_UNROLL
  for (int i = 0; i < 4; ++i) store(to + i * stride, four[i]);
}

// The sum of 64-bit words, modulo 2^64.
struct Checksum {
  typedef uint64_t Pair __attribute__((vector_size(16)));
  Words wide = {};
  Pair narrow = {};

  // `bytes` is a multiple of 16.
  SPARSE_LAYERS_INLINE void add(const void* data, size_t bytes) {
    const char* at = static_cast<const char*>(data);
    const size_t odd = bytes % sizeof wide;
    for (size_t i = 0; i < odd; i += sizeof narrow) narrow += load<Pair>(at + i);
    for (size_t i = odd; i < bytes; i += sizeof wide) wide += load<Words>(at + i);
  }
  SPARSE_LAYERS_INLINE uint64_t total() const {
    uint64_t sum = narrow[0] + narrow[1];
    for (int i = 0; i < kWidth / 2; ++i) sum += wide[i];
    return sum;
  }
};
