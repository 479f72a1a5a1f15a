#include "path.h"

#ifdef __x86_64__
namespace sparse_layers {
namespace {
constexpr int kWidth = 16, kAccumulators = 24;
#define SPARSE_LAYERS_AVX512
SPARSE_LAYERS_BEGIN_TARGET("avx512f,fma")
#include "common.h"
#include "float32.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Float32Kernels kAvx512Float32 = kFloat32Kernels;
}  // namespace sparse_layers
#endif
