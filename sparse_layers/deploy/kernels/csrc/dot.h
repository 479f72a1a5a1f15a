// Dot products of quads: four unsigned bytes of activations with four signed bytes of weights, in
// each lane. A part of int8.h.
//
// Without VNNI, each pair of products is added in 16 bits. Activations are at most 254, and packing
// keeps the sum of a pair of weights within 129, so every path gives the exact sum.

// Returns `sum` plus the dot product of each lane's quads.
SPARSE_LAYERS_INLINE Bits dot(Bits sum, Bits x, Bits weights) {
#if defined(SPARSE_LAYERS_VNNI) && defined(SPARSE_LAYERS_AVX2)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(weights));
  return sum;
#elif defined(SPARSE_LAYERS_VNNI)
  // With the intrinsic, GCC copies the sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weights));
  return sum;
#elif defined(SPARSE_LAYERS_AVX512)
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)x, (__m512i)weights);
  return sum + (Bits)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(SPARSE_LAYERS_AVX2)
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)x, (__m256i)weights);
  return sum + (Bits)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#else
  typedef int16_t Shorts __attribute__((vector_size(4 * kWidth)));
  typedef uint16_t Halves __attribute__((vector_size(4 * kWidth)));
  const Halves low = (Halves)((Shorts)((Halves)weights << 8) >> 8);
  const Halves high = (Halves)((Shorts)weights >> 8);
  const Bits pairs = (Bits)(((Halves)x & 255) * low + ((Halves)x >> 8) * high);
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
