// Dot products of quads: four bytes of activations with four of weights, in each lane. Every path
// gives the exact sum. A part of int8.h.

// Activations lie in [0, 254]. VNNI takes them so, and the other paths with 127 subtracted.
#ifdef SPARSE_LAYERS_AVX512
constexpr int kByteOffset = 0;
#else
constexpr int kByteOffset = 127;
#endif

// Converts unsigned bytes to the form that this path multiplies.
SPARSE_LAYERS_INLINE Bits as_operands(Bits bytes) {
  return kByteOffset ? (bytes + 0x01010101) ^ 0x80808080 : bytes;
}

// Returns `sum` plus the dot product of each lane's quads.
SPARSE_LAYERS_INLINE Bits dot(Bits sum, Bits x, Bits weights) {
#if defined(SPARSE_LAYERS_AVX512)
  // With the intrinsic, GCC copies the sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
  return sum;
#elif defined(SPARSE_LAYERS_AVX2)
  // vpmaddubsw saturates at 32767. With the weights' signs moved to x, a pair is at most 2 * 127^2.
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                             _mm256_sign_epi8((__m256i)x, (__m256i)weights));
  return sum + (Bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
  typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
  typedef uint16_t Halves __attribute__((vector_size(4 * kWidth)));
  const auto low = [](Bits bytes) { return (Halves)((Shorts)((Halves)bytes << 8) >> 8); };
  const auto high = [](Bits bytes) { return (Halves)((Shorts)bytes >> 8); };
  const Bits pairs = (Bits)(low(x) * low(weights) + high(x) * high(weights));
  return sum + (Bits)((Ints)(pairs << 16) >> 16) + (Bits)((Ints)pairs >> 16);
#endif
}

// Returns the lowest byte of each lane of four vectors, in order. No lane may exceed 255.
SPARSE_LAYERS_INLINE Bits narrowed(const Bits* parts) {
#if defined(SPARSE_LAYERS_AVX512)
  const __m512i bytes =
      _mm512_packus_epi16(_mm512_packus_epi32((__m512i)parts[0], (__m512i)parts[1]),
                          _mm512_packus_epi32((__m512i)parts[2], (__m512i)parts[3]));
  return (Bits)pick((Floats)bytes, Ints{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
#elif defined(SPARSE_LAYERS_AVX2)
  const __m256i bytes =
      _mm256_packus_epi16(_mm256_packus_epi32((__m256i)parts[0], (__m256i)parts[1]),
                          _mm256_packus_epi32((__m256i)parts[2], (__m256i)parts[3]));
  return (Bits)pick((Floats)bytes, Ints{0, 4, 1, 5, 2, 6, 3, 7});
#else
  uint8_t bytes[4 * kWidth];
  for (int i = 0; i < 4 * kWidth; ++i) bytes[i] = parts[i / kWidth][i % kWidth];
  return load<Bits>(bytes);
#endif
}
