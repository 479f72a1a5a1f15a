// The table of kernels, by instruction set and type.
#include "path.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace sparse_layers {
namespace {

#ifdef __x86_64__
// The instruction sets that the processor has, and whose registers the system saves.
struct Features {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_bytes = false, vnni = false;
};

// Not __builtin_cpu_supports, which in many GCC releases finds nothing on Hygon and Zhaoxin.
Features read_features() {
  constexpr unsigned kBasics = bit_OSXSAVE | bit_AVX | bit_FMA;
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe6;  // bits of XCR0
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || (c & kBasics) != kBasics) return {};
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return {};
  Features has;
  has.avx2 = (saved & kYmmState) == kYmmState && (b & bit_AVX2);
  has.avx512 = has.avx2 && (saved & kZmmState) == kZmmState && (b & bit_AVX512F);
  has.avx512_bytes = has.avx512 && (b & bit_AVX512BW);
  has.vnni = has.avx512_bytes && (c & bit_AVX512VNNI);
  constexpr unsigned kAvxVnni = 1 << 4;
  has.avx_vnni = has.avx2 && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kAvxVnni);
  return has;
}
#endif

// Returns the paths that this processor supports, the best first.
std::vector<Path> usable_paths() {
  std::vector<Path> paths;
#ifdef __x86_64__
  const Features has = read_features();
  if (has.vnni) paths.push_back({"vnni", kAvx512Float32, kVnniInt8});
  if (has.avx512) {
    paths.push_back({"avx512", kAvx512Float32, has.avx512_bytes ? kAvx512Int8 : kAvx2Int8});
  }
#ifdef SPARSE_LAYERS_HAS_AVX_VNNI
  if (has.avx_vnni) paths.push_back({"avxvnni", kAvx2Float32, kAvxVnniInt8});
#endif
  if (has.avx2) paths.push_back({"avx2", kAvx2Float32, kAvx2Int8});
#endif
  paths.push_back({"portable", kPortableFloat32, kPortableInt8});
  return paths;
}

}  // namespace

const Path& chosen_path() {
  static const std::vector<Path> usable = usable_paths();
  const char* wanted = std::getenv("SPARSE_LAYERS_ISA");
  if (!wanted || !*wanted) return usable.front();
  std::string names;
  for (const Path& path : usable) {
    if (std::strcmp(path.name, wanted) == 0) return path;
    names += std::string(names.empty() ? "" : ", ") + path.name;
  }
  throw std::invalid_argument(std::string("SPARSE_LAYERS_ISA is \"") + wanted +
                              "\", but this processor runs only: " + names);
}

}  // namespace sparse_layers
