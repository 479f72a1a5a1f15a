// The sizes of the caches.
#pragma once

#include <unistd.h>

#include <cstdint>

namespace sparse_layers {

constexpr int kCacheLine = 64;
constexpr int64_t kLineFloats = kCacheLine / sizeof(float);

// Returns the bytes of a core's data cache at level 1 or 2, or a common size if they are not known.
inline int64_t cache_size(int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
  static const int64_t sizes[] = {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
  if (sizes[level - 1] >= 1 << 14) return sizes[level - 1];
#endif
  return level == 1 ? 1 << 15 : 1 << 20;
}

}  // namespace sparse_layers
