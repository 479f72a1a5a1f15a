#include "path.h"

#ifdef __x86_64__
namespace sparse_layers {
namespace {
constexpr int kWidth = 16, kAccumulators = 24;
#define SPARSE_LAYERS_AVX512
SPARSE_LAYERS_BEGIN_TARGET("avx512f,fma")
#include "kernel.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Path kAvx512Path = {"avx512", kWidth, kTileVectors* kWidth, run, activate_all};
}  // namespace sparse_layers
#endif
