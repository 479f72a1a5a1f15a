// The int8 kernels for AVX-512 processors that have no VNNI.
#include "path.h"

#ifdef __x86_64__
namespace sparse_layers {
namespace {
constexpr int kWidth = 16, kAccumulators = 24;
#define SPARSE_LAYERS_AVX512
SPARSE_LAYERS_BEGIN_TARGET("avx512f,avx512bw,fma")
#include "common.h"
#include "int8.h"
SPARSE_LAYERS_END_TARGET
}  // namespace

const Int8Kernels kAvx512Int8 = kInt8Kernels;
}  // namespace sparse_layers
#endif
