// The int8 kernels for processors that have VNNI on 256 bits, without AVX-512.
#include "path.h"

#ifdef SPARSE_LAYERS_HAS_AVX_VNNI
namespace sparse_layers {
namespace {
constexpr int kWidth = 8, kAccumulators = 12;
#define SPARSE_LAYERS_AVX2
#define SPARSE_LAYERS_VNNI
SPARSE_LAYERS_BEGIN_TARGET("avx2,fma")
#include "common.h"
#include "int8.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Int8Kernels kAvxVnniInt8 = kInt8Kernels;
}  // namespace sparse_layers
#endif
