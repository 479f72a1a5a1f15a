#include "path.h"

#ifdef __x86_64__
namespace sparse_layers {
namespace {
constexpr int kWidth = 8, kAccumulators = 12;
#define SPARSE_LAYERS_AVX2
SPARSE_LAYERS_BEGIN_TARGET("avx2,fma")
#include "common.h"
#include "float32.h"
#include "int8.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Float32Kernels kAvx2Float32 = kFloat32Kernels;
const Int8Kernels kAvx2Int8 = kInt8Kernels;
}  // namespace sparse_layers
#endif
