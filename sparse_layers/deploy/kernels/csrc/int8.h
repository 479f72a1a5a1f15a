// The int8 kernels of one path. Include common.h first.

#include "dot.h"
#include "quantize.h"
#include "quads_in.h"
#include "multiply_quads.h"

// Runs one task: quantises the input tile, multiplies each panel by it, and writes the outputs.
void run_int8(const Product& p, const Task& task, Worker& worker) {
  const PackedWeight& weight = p.weight;
  const bool single = is_single(p);
  const int vectors = (task.tokens + kWidth - 1) / kWidth, stride = single ? 1 : vectors * kWidth;
  QuantizedTokens tokens;
  fill_quads(p, task, stride, worker, tokens);
  const Finisher<QuantizedTokens> finish = finisher<QuantizedTokens>(p.epilogue.activation);
  for (int64_t index = task.first_panel; index < task.end_panel; ++index) {
    const int rows = std::min<int64_t>(kPanelRows, weight.rows - index * kPanelRows);
    const int64_t channel = task.group * weight.rows + index * kPanelRows;
    const Sums sums = {worker.sums, channel, rows, stride, nullptr};
    const Panel panel = weight.panel(task.group, index);
    if (single) {
      multiply_quad_token(panel, weight, worker);
    } else {
      with_vectors(vectors, [&](auto count) {
        multiply_quad_tile<count()>(p, task, panel, sums, tokens, finish, worker);
      });
    }
    if (p.channels_last) finish(p, task, sums, tokens);
  }
}

constexpr Int8Kernels kInt8Kernels = {
    {kWidth, kTileVectors* kWidth, run_int8}, measure_image, quantize_plane};
