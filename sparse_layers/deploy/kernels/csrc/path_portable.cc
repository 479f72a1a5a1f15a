// Four floats to a vector, which the compiler maps to SSE2, NEON or whatever the processor has.
#include "path.h"

namespace sparse_layers {
namespace {
constexpr int kWidth = 4, kAccumulators = 12;
#include "kernel.h"
}  // namespace

const Path kPortablePath = {"portable", kWidth, kTileVectors* kWidth, run, activate_all};
}  // namespace sparse_layers
