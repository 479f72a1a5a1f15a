// The float32 kernels of one path. Include common.h first.

#include "multiply_tile.h"
#include "multiply_token.h"
#include "rows.h"
#include "sliding.h"
#include "filter.h"
#include "attention.h"

// Runs one task: fills the input tile, multiplies each panel by it, and writes the outputs.
void run_float32(const Product& p, const Task& task, Worker& worker) {
  const PackedWeight& weight = p.weight;
  const bool single = is_single(p);
  const int vectors = (task.tokens + kWidth - 1) / kWidth, stride = single ? 1 : vectors * kWidth;
  fill_tile(p, task, stride, worker.tile);
  const Finisher<FloatTokens> finish = finisher<FloatTokens>(p.epilogue.activation);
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
    const int64_t channel = task.group * weight.rows + first * kPanelRows;
    finish(p, task, {worker.sums, channel, rows, stride, nullptr}, {});
  }
}

constexpr Float32Kernels kFloat32Kernels = {{kWidth, kTileVectors* kWidth, run_float32},
                                            filter_planes,
                                            finish_lines,
                                            average_rows,
                                            softmax_rows,
                                            normalize_rows,
                                            attend};
