// Divides a chain into stages. Times are in nanoseconds, and only their rough sizes matter.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "chain.h"
#include "path.h"

namespace sparse_layers {
namespace {

constexpr double kCallTime = 1500, kJoinTime = 3000;
constexpr double kMissTime = 0.06;    // for a byte of activations from beyond the cache
constexpr double kWeightTime = 0.02;  // for a byte of weights, which are prefetched better

bool is_pointwise(const Axis& a) { return a.kernel == 1 && a.stride == 1 && a.in == a.out; }

class Planner {
 public:
  Planner(const ChainGraph& graph, int64_t threads)
      : graph_(graph), chain_(graph.chain), threads_(threads), budget_(chain_.cache_bytes * 0.75) {}

  // Whether a link on its own finds its values in no cache, or in another thread's.
  bool misses(int index) const { return threads_ > 1 || all_bytes(index) > 2 * budget_; }

  // Returns the time of one link on all of its inputs, with the threads inside it.
  double time_alone(int index) const {
    const Link& link = chain_.links[index];
    const double work =
        time_of(link, chain_.images, link.down.out) + misses(index) * all_bytes(index) * kMissTime;
    return work / threads_ + (threads_ > 1) * kJoinTime;
  }

  // Chooses a stage's pieces, and returns its time. That is infinite if pieces make no sense.
  double divide(Stage& stage) const {
    double local = 0, whole = 0, weights = 0;  // bytes; the first two for one image
    for (int i = stage.first; i < stage.end; ++i) {
      const Link& link = chain_.links[i];
      const auto is_local = [&](int value) { return graph_.is_local(value, stage); };
      const auto is_far = [&](int value) {
        return !is_local(value) && (value == link.output || graph_.writer[value] < stage.first);
      };
      local = std::max(local, bytes_around(link, [](int) { return true; }));
      whole += bytes_around(link, is_far);
      weights += link.weight ? link.weight->bytes : 0;
    }
    const Chain::Value& last = chain_.values[chain_.links[stage.end - 1].output];
    stage.is_banded = (local > budget_ || chain_.images < threads_) && can_band(stage);
    stage.length = stage.is_banded ? last.height : chain_.images;
    const int64_t repeats = stage.is_banded ? chain_.images : 1;
    const int64_t wanted = std::ceil(local * chain_.images / repeats / budget_);
    // A piece should be whole tiles, or else whole vectors.
    const int64_t tokens = last.width * (stage.is_banded ? 1 : last.height);
    const int64_t step = threads_ / std::gcd(threads_, repeats), pieces = round_up(wanted, step);
    for (int64_t unit : {tile_tokens_, kLanes, 1}) {
      stage.granule = unit / std::gcd(unit, tokens);
      if (tokens == 1 || stage.granule * pieces <= stage.length * 5 / 4) break;
    }
    for (int i = stage.first; i < stage.end; ++i) {
      if (chain_.links[i].kind == Link::kAttention)
        stage.granule = chain_.links[i].attention.queries;
    }
    stage.pieces = std::min(pieces, divide_up(stage.length, stage.granule));
    if (stage.pieces * repeats == 1) return INFINITY;

    const int64_t size =
        divide_up(divide_up(stage.length, stage.granule), stage.pieces) * stage.granule;
    const int64_t start = (stage.length - std::min(size, stage.length)) / 2;
    Span rows[kLongestStage];
    if (stage.is_banded)
      graph_.rows_for(stage, {start, std::min(stage.length, start + size)}, rows);
    double piece = weights > budget_ / 2 ? weights * kWeightTime : 0;
    for (int i = stage.first; i < stage.end; ++i) {
      const Link& link = chain_.links[i];
      piece += stage.is_banded ? time_of(link, 1, rows[i - stage.first].size())
                               : time_of(link, size, link.down.out);
    }
    // That was a largest piece. Over several turns, the smaller ones make up for it.
    double turns = divide_up(stage.pieces * repeats, threads_);
    if (turns > 1) turns *= double(stage.length) / (size * stage.pieces);
    return turns * piece + chain_.images * whole * kMissTime / threads_ +
           (threads_ > 1) * kJoinTime;
  }

 private:
  double all_bytes(int index) const {
    return chain_.images * bytes_around(chain_.links[index], [](int) { return true; });
  }

  // Returns the bytes, for one image, of those of a link's values that `counts`.
  template <typename Counts>
  double bytes_around(const Link& link, Counts counts) const {
    double bytes = 0;
    const auto add = [&](int index) {
      const Chain::Value& value = chain_.values[index];
      if (counts(index)) bytes += 4. * value.channels * value.height * value.width;
    };
    link.for_each_input(add), add(link.output);
    return bytes;
  }

  double time_of(const Link& link, int64_t images, int64_t rows) const {
    const double outputs = chain_.values[link.output].channels;
    const double taps = link.down.kernel * link.across.kernel;
    if (link.kind == Link::kAttention) return images * link.attention.keys * outputs * 0.4 / kLanes;
    if (link.is_product()) {
      const double vectors = divide_up(images * rows * link.across.out, kLanes) + 0.5;
      return kCallTime + vectors * (0.05 * link.weight->bytes + 2 * outputs);
    }
    // A window slides over all the rows that it reaches, and takes a while to start.
    const double steps = rows + (link.down.kernel - 1.) / link.down.stride + (taps > 1 ? 2 : 0);
    return kCallTime + images * outputs * steps * link.across.out / kLanes * (0.2 * taps + 1.5);
  }

  // Whether each band can be computed on its own. Bands overlap before a window, so the values
  // there must be local.
  bool can_band(const Stage& stage) const {
    const int64_t height = chain_.links[stage.end - 1].down.out;
    bool overlaps[kLongestStage] = {};
    for (int i = stage.end - 1; i >= stage.first; --i) {
      const Link& link = chain_.links[i];
      const bool own = overlaps[i - stage.first];
      if (!graph_.is_local(link.output, stage) && (own || link.down.out != height)) return false;
      for (int64_t row : {int64_t{0}, link.down.out - 1}) {
        if (reach_of(link.down, {row, row + 1}).size() <= 0) return false;  // it reads only padding
      }
      if (const int source = graph_.writer[link.source] - stage.first; source >= 0) {
        if (measures_images(link)) return false;
        overlaps[source] |= own || !is_pointwise(link.down);
      }
      if (link.residual != Link::kNone && graph_.writer[link.residual] >= stage.first) {
        overlaps[graph_.writer[link.residual] - stage.first] |= own;
      }
    }
    return height > 1;
  }

  const ChainGraph& graph_;
  const Chain& chain_;
  const int64_t threads_;
  const int tile_tokens_ = chosen_path().int8.product.tile_tokens;
  const double budget_;  // for the values of a piece; the weights and the tile need the rest
};

}  // namespace

ChainGraph::ChainGraph(const Chain& chain)
    : chain(chain), writer(chain.values.size(), -1), last_reader(writer), is_turned(writer.size()) {
  for (size_t i = 0; i < chain.links.size(); ++i) {
    const Link& link = chain.links[i];
    const bool can_turn =
        chain.is_tokens && chain.images > 1 && (link.is_product() || link.kind == Link::kAttention);
    link.for_each_input([&](int value) {
      last_reader[value] = i;
      if (!can_turn || value == link.residual) is_turned[value] = false;
    });
    writer[link.output] = i, last_reader[link.output] = chain.links.size();  // until it is read
    is_turned[link.output] =
        can_turn && !chain.values[link.output].given && link.residual == Link::kNone;
  }
}

void ChainGraph::rows_for(const Stage& stage, Span band, Span* rows) const {
  const auto need = [&](int value, Span more) {
    if (value == Link::kNone || writer[value] < stage.first) return;
    Span& own = rows[writer[value] - stage.first];
    own = own.size() ? Span{std::min(own.first, more.first), std::max(own.end, more.end)} : more;
  };
  std::fill_n(rows, stage.end - stage.first, Span{});
  for (int i = stage.end - 1; i >= stage.first; --i) {
    const Link& link = chain.links[i];
    if (!is_local(link.output, stage)) need(link.output, band);
    need(link.source, reach_of(link.down, rows[i - stage.first]));
    need(link.residual, rows[i - stage.first]);
  }
}

std::vector<Stage> plan_stages(const ChainGraph& graph, int64_t threads) {
  const Planner planner(graph, threads);
  const int count = graph.chain.links.size();
  // The least time for the links from each one on, and the stage that this starts with.
  std::vector<double> times(count + 1);
  std::vector<Stage> best(count);
  for (int first = count - 1; first >= 0; --first) {
    best[first] = {first, first + 1, false, graph.chain.images};
    times[first] = planner.time_alone(first) + times[first + 1];
    if (!planner.misses(first) && (first + 1 == count || !planner.misses(first + 1))) continue;
    for (int end = first + 2; end <= std::min(count, first + kLongestStage); ++end) {
      Stage stage = {first, end};
      const double time = planner.divide(stage) + times[end];
      if (time < times[first]) times[first] = time, best[first] = stage;
    }
  }
  std::vector<Stage> stages;
  for (int first = 0; first < count; first = best[first].end) stages.push_back(best[first]);
  return stages;
}

}  // namespace sparse_layers
