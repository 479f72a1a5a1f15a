// Chooses an instruction path, and divides a product among threads.
#include "product.h"

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "path.h"

#ifdef _OPENMP
extern "C" int omp_get_max_threads();  // Clang is often installed without omp.h
#else
static int omp_get_max_threads() { return 1; }
#endif

namespace sparse_layers {
namespace {

// Waking a thread costs about as much as multiplying this many bytes of weight by one vector.
constexpr int64_t kWorkPerThread = 1 << 16;

int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// Returns the path that SPARSE_LAYERS_ISA names, or else the widest that this processor supports.
const Path& chosen_path() {
  static const std::vector<const Path*> usable = [] {
    std::vector<const Path*> paths;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) paths.push_back(&kAvx512Path);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      paths.push_back(&kAvx2Path);
    }
#endif
    paths.push_back(&kPortablePath);
    return paths;
  }();
  const char* wanted = std::getenv("SPARSE_LAYERS_ISA");
  if (!wanted || !*wanted) return *usable.front();
  std::string names;
  for (const Path* path : usable) {
    if (std::strcmp(path->name, wanted) == 0) return *path;
    names += std::string(names.empty() ? "" : ", ") + path->name;
  }
  throw std::invalid_argument(std::string("SPARSE_LAYERS_ISA is \"") + wanted +
                              "\", but this processor runs only: " + names);
}

// Returns a buffer of `floats` floats, aligned to a cache line. The calling thread reuses it
// between calls, because allocating new pages costs more than a small product.
float* scratch(int64_t floats) {
  thread_local std::vector<float> memory;
  const size_t size = floats + kCacheLine / sizeof(float);
  if (memory.size() < size) memory = std::vector<float>(size);
  void* start = memory.data();
  size_t room = size * sizeof(float);
  return static_cast<float*>(std::align(kCacheLine, floats * sizeof(float), start, room));
}

}  // namespace

void compute(const Product& p) {
  const Path& path = chosen_path();
  const PackedWeight& weight = p.weight;
  const int64_t vectors = divide_up(p.tokens(), path.width), panels = weight.panels_per_group();
  if (vectors == 0) return;
  const int64_t work = vectors * (weight.bytes + weight.groups * weight.columns() * 4);
  int64_t threads = std::clamp<int64_t>(work / kWorkPerThread, 1, omp_get_max_threads());
  // Tiles are as wide as possible, unless that would leave threads idle.
  const int64_t tiles = std::clamp(divide_up(threads, weight.groups * panels),
                                   divide_up(p.tokens(), path.tile_tokens), vectors);
  const int64_t units = weight.groups * tiles * panels;
  threads = std::min(threads, units);

  const int64_t stride = p.tokens() == 1 ? 1 : divide_up(vectors, tiles) * path.width;
  const int64_t tile_floats = divide_up((weight.columns() + kBlockReach) * stride, 16) * 16;
  const int64_t worker_floats = tile_floats + kPanelRows * kTileTokens;
  float* memory = scratch(threads * worker_floats);

  uint64_t checksum = 0;
  bool malformed = false;
#pragma omp parallel for num_threads(threads) if (threads > 1) reduction(+ : checksum) \
    reduction(|| : malformed)
  for (int64_t thread = 0; thread < threads; ++thread) {
    float* own = memory + thread * worker_floats;
    Worker worker = {own, own + tile_floats, 0, false};
    const int64_t end = units * (thread + 1) / threads;
    for (int64_t unit = units * thread / threads; unit < end;) {
      const int64_t panel = unit % panels, count = std::min(panels - panel, end - unit);
      const int64_t tile = unit / panels % tiles, group = unit / panels / tiles;
      const int64_t first = vectors * tile / tiles * path.width;
      const int tokens = std::min(vectors * (tile + 1) / tiles * path.width, p.tokens()) - first;
      path.run(p, {group, panel, panel + count, first, tokens}, worker);
      unit += count;
    }
    checksum += worker.checksum;
    malformed = malformed || worker.malformed;
  }
  if (malformed) throw_damaged("a slice is out of bounds");
  if (checksum != weight.panel_checksum) throw_damaged("its checksum is wrong");
}

void activate(Activation activation, const float* x, int64_t count, float* y) {
  chosen_path().activate(activation, x, count, y);
}

}  // namespace sparse_layers
