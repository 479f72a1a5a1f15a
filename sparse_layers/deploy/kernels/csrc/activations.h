// Activation functions on vectors. NaN stays NaN. A part of common.h.

constexpr float kRounder = 12582912;  // 1.5 * 2^23: a sum with it holds an integer in its low bits

// Given a constant, GCC turns the plain form into a comparison and a blend.
#if defined(SPARSE_LAYERS_AVX2)
SPARSE_LAYERS_INLINE Floats at_least(Floats x, float low) { return _mm256_max_ps(splat(low), x); }
SPARSE_LAYERS_INLINE Floats at_most(Floats x, float high) { return _mm256_min_ps(splat(high), x); }
#elif defined(SPARSE_LAYERS_AVX512)
SPARSE_LAYERS_INLINE Floats at_least(Floats x, float low) {
  return _mm512_maskz_max_ps(-1, splat(low), x);
}
SPARSE_LAYERS_INLINE Floats at_most(Floats x, float high) {
  return _mm512_maskz_min_ps(-1, splat(high), x);
}
#else
SPARSE_LAYERS_INLINE Floats at_least(Floats x, float low) { return x < low ? splat(low) : x; }
SPARSE_LAYERS_INLINE Floats at_most(Floats x, float high) { return x > high ? splat(high) : x; }
#endif

// The functions below take a few vectors, and do each step for all of them. One vector's steps
// depend on each other, and the processor cannot look far enough ahead to overlap the next's.
#define SPARSE_LAYERS_EACH(i) SPARSE_LAYERS_UNROLL for (int i = 0; i < kCount; ++i)

// Replaces each x by a polynomial of it. The coefficient of the highest power comes first.
template <int kCount, int kTerms>
SPARSE_LAYERS_INLINE void polynomial(Floats (&x)[kCount], const float (&coefficients)[kTerms]) {
  Floats sum[kCount];
  SPARSE_LAYERS_EACH(i) sum[i] = splat(coefficients[0]);
  SPARSE_LAYERS_UNROLL
  for (int term = 1; term < kTerms; ++term) {
    SPARSE_LAYERS_EACH(i) sum[i] = sum[i] * x[i] + coefficients[term];
  }
  SPARSE_LAYERS_EACH(i) x[i] = sum[i];
}

constexpr float kLog2E = 1.44269504f;
constexpr float kMostPower = 86;  // of two: no later product is then subnormal, which is slow

// Replaces each x within kMostPower by 2^x, as 2^n * 2^r with |r| <= 1/2. The polynomial for 2^r is
// a minimax fit, with a relative error under 1e-7.
template <int kCount>
SPARSE_LAYERS_INLINE void power_of_two(Floats (&x)[kCount]) {
  constexpr float kBiased = kRounder + 127;  // a sum with it ends in the exponent's bits
  Floats rounded[kCount];
  SPARSE_LAYERS_EACH(i) rounded[i] = x[i] + kBiased;
  SPARSE_LAYERS_EACH(i) x[i] -= rounded[i] - kBiased;
  polynomial(x, {0.00132647291f, 0.00967151264f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.f});
  SPARSE_LAYERS_EACH(i) x[i] *= (Floats)((Bits)rounded[i] << 23);
}

// GELU is max(x, 0) - a * tail(a), where a is |x| and tail is the normal distribution's. The
// polynomial is a minimax fit of log2(tail), which leaves an error under 2e-7.
template <int kCount>
SPARSE_LAYERS_INLINE void gelu(Floats (&x)[kCount]) {
  Floats a[kCount], tail[kCount];
  SPARSE_LAYERS_EACH(i) tail[i] = a[i] = at_most((Floats)((Bits)x[i] & 0x7FFFFFFF), 5.7f);
  polynomial(tail, {2.38613914e-5f, -0.000689339428f, 0.00782349793f, -0.0530276564f, -0.459041522f,
                    -1.15112184f, -1.f});
  power_of_two(tail);
  SPARSE_LAYERS_EACH(i) x[i] = at_least(x[i], 0) - a[i] * tail[i];
}

// Applies the activation to each x.
template <Activation kActivation, int kCount>
SPARSE_LAYERS_INLINE void activate(Floats (&x)[kCount]) {
  if constexpr (kActivation == Activation::kRelu) {
    SPARSE_LAYERS_EACH(i) x[i] = at_least(x[i], 0);
  } else if constexpr (kActivation == Activation::kRelu6) {
    SPARSE_LAYERS_EACH(i) x[i] = at_most(at_least(x[i], 0), 6);
  } else if constexpr (kActivation == Activation::kHardSwish) {
    SPARSE_LAYERS_EACH(i) x[i] *= at_most(at_least(x[i] * (1.f / 6) + 0.5f, 0), 1);
  } else if constexpr (kActivation == Activation::kGelu) {
    gelu(x);
  } else if constexpr (kActivation != Activation::kNone) {  // these take a sigmoid
    Floats odds[kCount];
    SPARSE_LAYERS_EACH(i) {
      const bool is_tanh = kActivation == Activation::kGeluTanh;
      const Floats logit = is_tanh ? 1.59576912f * (x[i] + 0.044715f * x[i] * x[i] * x[i]) : x[i];
      odds[i] = at_most(at_least(logit * -kLog2E, -kMostPower), kMostPower);
    }
    power_of_two(odds);
    const bool is_bare = kActivation == Activation::kSigmoid;
    SPARSE_LAYERS_EACH(i) x[i] = (is_bare ? splat(1) : x[i]) / (1 + odds[i]);
  }
}

// Whether an activation is so short that an inner loop may hold it, and branch to it.
constexpr bool is_piecewise(Activation activation) { return activation <= Activation::kHardSwish; }

template <int kCount>
SPARSE_LAYERS_INLINE void activate_piecewise(Activation activation, Floats (&x)[kCount]) {
  if (activation == Activation::kRelu6) {
    activate<Activation::kRelu6>(x);
  } else if (activation == Activation::kRelu) {
    activate<Activation::kRelu>(x);
  } else if (activation == Activation::kHardSwish) {
    activate<Activation::kHardSwish>(x);
  }
}

// Calls `job` with the activation as a compile-time constant, so that its loops do not branch on
// it.
template <Activation kActivation = Activation::kSigmoid, typename Job>
auto specialised(Activation activation, Job job) {
  if constexpr (kActivation != Activation::kNone) {
    constexpr auto kPrevious = static_cast<Activation>(static_cast<int>(kActivation) - 1);
    if (activation != kActivation) return specialised<kPrevious>(activation, job);
  }
  return job(std::integral_constant<Activation, kActivation>());
}
