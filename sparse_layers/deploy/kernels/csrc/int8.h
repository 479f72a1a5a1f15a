// The int8 kernels of one path. Include common.h first.

// The registers hold the sums of kGroupRows rows for kQuadVectors vectors of tokens. Without VNNI,
// a dot product needs two more registers, and takes longer than a load.
constexpr int kGroupRows = kAccumulators >= 16 ? 4 : 2;
#ifdef SPARSE_LAYERS_VNNI
constexpr int kQuadVectors = kGroupRows == 4 ? 4 : 6;
constexpr float kLoadCost = kGroupRows == 4 ? 1.55 : 1;
#else
constexpr int kQuadVectors = 4;
constexpr float kLoadCost = 0.9;
#endif

#include "dot.h"
#include "quantize.h"
#include "quads_in.h"
#include "group_out.h"
#include "multiply_quads.h"
#include "multiply_quad_token.h"

// Runs one task: quantises the input tile, multiplies each panel by it, and writes the outputs.
void run_int8(const Product& p, const Task& task, Worker& worker) {
  const PackedWeight& weight = p.weight;
  const bool single = is_single(p);
  const int vectors = (task.tokens + kWidth - 1) / kWidth, stride = single ? 1 : vectors * kWidth;
  QuantizedTokens tokens;
  fill_quads(p, task, stride, worker, tokens);
  const Finisher<QuantizedTokens> finish = finisher<QuantizedTokens>(p.epilogue.activation);
  for (int64_t index = task.first_panel; index < task.end_panel; ++index) {
    const int rows = weight.rows_of_panel(index);
    const int64_t channel = task.group * weight.rows + index * kPanelRows;
    const Sums sums = {worker.sums, channel, rows, stride, nullptr};
    if (single) {
      multiply_quad_token(weight.panel(task.group, index), weight, worker);
    } else {
      const uint32_t* panel = worker.grouped->panel(task.group * weight.panels_per_group() + index);
      with_vectors<kQuadVectors>(vectors, [&](auto count) {
        multiply_quad_tile<count()>(p, task, panel, sums, tokens, finish, worker);
      });
    }
    if (p.layout.y_last) finish(p, task, sums, tokens);
  }
}

constexpr Int8Kernels kInt8Kernels = {{kWidth, kQuadVectors* kWidth, run_int8},
                                      {kGroupRows, kQuadVectors * sizeof(Bits), kLoadCost},
                                      measure_image,
                                      quantize_plane};
