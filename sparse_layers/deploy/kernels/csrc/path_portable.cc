// Four floats to a vector, which the compiler maps to SSE2, NEON or whatever the processor has.
#include "path.h"

namespace sparse_layers {
namespace {
constexpr int kWidth = 4, kAccumulators = 12;
#include "common.h"
#include "float32.h"
#include "int8.h"
}  // namespace

const Float32Kernels kPortableFloat32 = kFloat32Kernels;
const Int8Kernels kPortableInt8 = kInt8Kernels;
}  // namespace sparse_layers
