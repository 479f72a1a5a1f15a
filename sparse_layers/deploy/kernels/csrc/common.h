// What the float32 and int8 kernels share. Each path includes this file once, inside a namespace of
// its own that defines kWidth, the floats in a vector, and kAccumulators, the registers for sums.

constexpr int kTileVectors = std::min(8, kTileTokens / kWidth);

// Each header depends on the earlier ones.
#include "vectors.h"
#include "activations.h"
#include "planes.h"
#include "tile_in.h"
#include "tile_out.h"
#include "token_in.h"
