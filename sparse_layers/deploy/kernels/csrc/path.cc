// The table of kernels, by instruction set and type.
#include "path.h"

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

namespace sparse_layers {
namespace {

// Returns the paths that this processor supports, the best first.
std::vector<Path> usable_paths() {
  std::vector<Path> paths;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) {
    const bool has_bytes = __builtin_cpu_supports("avx512bw");
    if (has_bytes && __builtin_cpu_supports("avx512vnni")) {
      paths.push_back({"vnni", kAvx512Float32, kVnniInt8});
    }
    paths.push_back({"avx512", kAvx512Float32, has_bytes ? kAvx512Int8 : kAvx2Int8});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    paths.push_back({"avx2", kAvx2Float32, kAvx2Int8});
  }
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
