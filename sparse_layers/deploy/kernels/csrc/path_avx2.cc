#include "path.h"

#ifdef __x86_64__
namespace sparse_layers {
namespace {
constexpr int kWidth = 8, kAccumulators = 12;
SPARSE_LAYERS_BEGIN_TARGET("avx2,fma")
#include "kernel.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Path kAvx2Path = {"avx2", kWidth, kTileVectors* kWidth, run, activate_all};
}  // namespace sparse_layers
#endif
