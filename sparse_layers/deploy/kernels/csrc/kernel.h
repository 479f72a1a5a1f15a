// The work of one task. Each path includes this file once, inside a namespace of its own that
// defines kWidth, the floats in a vector, and kAccumulators, the registers available for sums.

constexpr int kTileVectors = std::min(8, kTileTokens / kWidth);

// clang-format off: each header depends on the earlier ones
#include "vectors.h"
#include "activations.h"
#include "tile_in.h"
#include "tile_out.h"
#include "multiply_tile.h"
#include "multiply_token.h"
// clang-format on

// Runs one task: fills the input tile, multiplies each panel by it, and writes the outputs.
void run(const Product& p, const Task& task, Worker& worker) {
  const PackedWeight& weight = p.weight;
  const bool single = p.tokens() == 1;
  const int vectors = (task.tokens + kWidth - 1) / kWidth, stride = single ? 1 : vectors * kWidth;
  fill_tile(p, task, stride, worker.tile);
  const int64_t together = single ? kStreams : 1;
  for (int64_t first = task.first_panel; first < task.end_panel; first += together) {
    const int count = std::min(together, task.end_panel - first);
    const int rows = std::min<int64_t>(count * kPanelRows, weight.rows - first * kPanelRows);
    std::fill_n(worker.sums, (rows + kLanes - 1) / kLanes * kLanes * stride, 0.f);
    Panel panels[kStreams];
    for (int i = 0; i < count; ++i) panels[i] = weight.panel(task.group, first + i);
    if (single) {
      multiply_token(panels, count, weight.columns(), worker);
    } else {
      multiply_tile(vectors, panels[0], weight.columns(), task.first_token == 0, worker);
    }
    const Sums sums = {worker.sums, task.group * weight.rows + first * kPanelRows, rows, stride};
    specialised<Finish>(p.activation, p, task, sums);
  }
}
