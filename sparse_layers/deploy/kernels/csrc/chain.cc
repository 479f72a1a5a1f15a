// Gives a chain's values their memory, and runs its stages.
#include "chain.h"

#include <algorithm>
#include <map>

#include "path.h"
#include "threads.h"

namespace sparse_layers {

// Hands out the lowest free ranges of one buffer, so that few of its lines are ever touched.
class Arena {
 public:
  int64_t size = 0;

  int64_t take(int64_t floats) {
    int64_t start = 0;
    floats = round_up(std::max<int64_t>(floats, 1), kLineFloats);
    for (const auto& [first, end] : taken_) {
      if (first - start >= floats) break;
      start = end;
    }
    size = std::max(size, taken_[start] = start + floats);
    return start;
  }

  void release(int64_t start) { taken_.erase(start); }

 private:
  std::map<int64_t, int64_t> taken_;
};

// Where some rows of some images of a value lie.
struct ChainRun::View {
  float* data;
  int64_t pitch;
};

namespace {

// Planes start on a cache line, and not all in the same few sets of the cache.
int64_t pitch_for(int64_t pixels) {
  const int64_t pitch = round_up(pixels, kLineFloats);
  return pixels == 1 ? 1 : pitch + (pitch % (8 * kLineFloats) == 0) * kLineFloats;
}

// Whether a link may write over its residual, which no other link will read from now on.
bool can_overwrite(const ChainGraph& graph, const Stage& stage, int index) {
  const Link& link = graph.chain.links[index];
  const int value = link.residual;
  if (value == Link::kNone || graph.chain.values[value].given ||
      graph.last_reader[value] != index || graph.writer[value] >= stage.first ||
      !link.is_product()) {
    return false;
  }
  bool is_read = link.source == value;
  for (int i = stage.first; i < index; ++i) {
    graph.chain.links[i].for_each_input([&](int read) { is_read |= read == value; });
  }
  return !is_read;
}

}  // namespace

ChainRun::ChainRun(const Chain& chain)
    : graph_(chain),
      threads_(threads_for(INT64_MAX)),
      stages_(plan_stages(graph_, threads_)),
      places_(chain.values.size()) {
  Arena arena;
  for (const Stage& stage : stages_) place_whole(stage, arena);
  floats_ = arena.size;
}

ChainRun::Place ChainRun::place(int at, int64_t images, int64_t rows, Arena& arena) const {
  const Chain::Value& value = graph_.chain.values[at];
  const bool is_turned = graph_.is_turned[at];
  const int64_t pitch = pitch_for(is_turned ? images : rows * value.width);
  return {arena.take((is_turned ? 1 : images) * value.channels * pitch), pitch};
}

// Places a stage's outputs and its threads' memory, and releases what no later stage reads.
void ChainRun::place_whole(const Stage& stage, Arena& arena) {
  const Chain& chain = graph_.chain;
  std::vector<int64_t> ended;
  for (int i = stage.first; i < stage.end; ++i) {
    const Link& link = chain.links[i];
    const Chain::Value& value = chain.values[link.output];
    const bool is_placed = !value.given && !graph_.is_local(link.output, stage);
    const bool overwrites = is_placed && can_overwrite(graph_, stage, i);
    if (overwrites) {
      places_[link.output] = places_[link.residual];
    } else if (is_placed) {
      places_[link.output] = place(link.output, chain.images, value.height, arena);
    }
    link.for_each_input([&](int read) {
      const bool is_whole = !chain.values[read].given && !graph_.is_local(read, stage);
      if (is_whole && graph_.last_reader[read] == i && !(overwrites && read == link.residual)) {
        ended.push_back(places_[read].offset);
      }
    });
  }
  const int64_t own = place_local(stage), first = arena.take(own * threads_);
  threads_memory_.push_back({first, first + own});
  arena.release(first);
  for (int64_t offset : ended) arena.release(offset);
}

// Places a stage's local values for its largest piece, and returns the floats that they need.
int64_t ChainRun::place_local(const Stage& stage) {
  const Chain& chain = graph_.chain;
  int64_t images = 1, most_rows[kLongestStage] = {};
  for (int64_t index = 0; index < stage.pieces; ++index) {
    Span rows[kLongestStage];
    if (stage.is_banded) graph_.rows_for(stage, stage.piece(index), rows);
    if (!stage.is_banded) images = std::max(images, stage.piece(index).size());
    for (int i = 0; i < kLongestStage; ++i) most_rows[i] = std::max(most_rows[i], rows[i].size());
  }
  Arena arena;
  for (int i = stage.first; i < stage.end; ++i) {
    const Link& link = chain.links[i];
    if (graph_.is_local(link.output, stage)) {
      const Chain::Value& value = chain.values[link.output];
      const int64_t rows = stage.is_banded ? most_rows[i - stage.first] : value.height;
      places_[link.output] = place(link.output, images, rows, arena);
    }
    link.for_each_input([&](int read) {
      if (graph_.last_reader[read] == i && graph_.is_local(read, stage))
        arena.release(places_[read].offset);
    });
  }
  return arena.size;
}

void ChainRun::run(float* memory) const {
  const Chain& chain = graph_.chain;
  for (size_t s = 0; s < stages_.size(); ++s) {
    const Stage& stage = stages_[s];
    std::vector<Quantizer> quantizers[kLongestStage];
    for (int i = stage.first; stage.is_banded && i < stage.end; ++i) {
      const Link& link = chain.links[i];
      if (!measures_images(link)) continue;
      const float* given = chain.values[link.source].given;
      Product whole = {*link.weight,
                       *link.cache,
                       chain.images,
                       link.down,
                       link.across,
                       {false, false},
                       given ? given : memory + places_[link.source].offset,
                       link.epilogue,
                       nullptr};
      if (!given) whole.pitches.x = places_[link.source].pitch;
      quantizers[i - stage.first] = measure(whole);
    }
    const int64_t pieces = stage.pieces * (stage.is_banded ? chain.images : 1);
    share(pieces, std::min(threads_, pieces), [&](int64_t thread, int64_t index, int64_t end) {
      float* own = memory + threads_memory_[s].first + thread * threads_memory_[s].size();
      for (; index < end; ++index) run_piece(stage, index, memory, own, quantizers);
    });
  }
}

void ChainRun::run_piece(const Stage& stage, int64_t index, float* memory, float* own,
                         const std::vector<Quantizer>* quantizers) const {
  const Chain& chain = graph_.chain;
  const Span piece = stage.piece(index % stage.pieces);
  const int64_t image = index / stage.pieces;
  const Span images = stage.is_banded ? Span{image, image + 1} : piece;
  Span rows[kLongestStage];
  if (stage.is_banded) graph_.rows_for(stage, piece, rows);
  const auto view = [&](int at, int64_t row) -> View {
    const Chain::Value& value = chain.values[at];
    const auto [offset, pitch] = value.given ? Place{0, value.height * value.width} : places_[at];
    if (graph_.is_local(at, stage)) {
      return {own + offset + (row - rows[graph_.writer[at] - stage.first].first) * value.width,
              pitch};
    }
    float* data = value.given ? value.given : memory + offset;
    if (graph_.is_turned[at]) return {data + images.first, pitch};
    return {data + images.first * value.channels * pitch + row * value.width, pitch};
  };
  for (int i = stage.first; i < stage.end; ++i) {
    const Link& link = chain.links[i];
    Axis down = link.down;
    Span in, out = rows[i - stage.first];
    if (stage.is_banded) {
      in = reach_of(down, out);
      down.padding += in.first - out.first * down.stride;
      down.in = in.size(), down.out = out.size();
    }
    const View x = view(link.source, in.first), y = view(link.output, out.first);
    const View residual =
        link.residual == Link::kNone ? View{nullptr, y.pitch} : view(link.residual, out.first);
    const Pitches pitches = {x.pitch, y.pitch, residual.pitch};
    const int64_t channels = chain.values[link.output].channels;
    Epilogue epilogue = link.epilogue;
    epilogue.residual = residual.data;
    if (link.kind == Link::kLayerNorm) {
      const LayerNorm& n = link.norm;
      compute(LayerNorm{images.size(), channels, x.data, n.gamma, n.beta, n.epsilon, y.data});
    } else if (link.kind == Link::kAttention) {
      Attention a = link.attention;
      const auto heads = [&](int at) -> Heads<float> {
        const auto [data, pitch] = view(at, 0);
        const int64_t width = chain.values[at].channels, size = width / a.heads;
        if (graph_.is_turned[at]) return {data, a.queries, size * pitch, 1, pitch};
        return {data, a.queries * width, size, width, 1};
      };
      a.q = heads(link.source), a.k = heads(link.keys), a.v = heads(link.values);
      a.y = heads(link.output), a.batch = images.size() / a.queries;
      if (a.mask.data) a.mask.data += images.first / a.queries * a.mask.batch;
      compute(a);
    } else if (link.kind == Link::kMaxPool) {
      compute(Filter{images.size(), channels, channels, down, link.across, x.data, nullptr,
                     epilogue, y.data, pitches});
    } else if (graph_.is_turned[link.source] || graph_.is_turned[link.output]) {
      const Layout layout = {!graph_.is_turned[link.source], !graph_.is_turned[link.output]};
      compute(Product{*link.weight,
                      *link.cache,
                      1,
                      {},
                      {images.size(), images.size()},
                      layout,
                      x.data,
                      epilogue,
                      y.data,
                      pitches});
    } else {
      const std::vector<Quantizer>& known = quantizers[i - stage.first];
      compute(Product{*link.weight, *link.cache, images.size(), down, link.across,
                      Layout::of_layer(false, link.down, link.across), x.data, epilogue, y.data,
                      pitches, known.empty() ? nullptr : &known[image * link.weight->groups]});
    }
  }
}

}  // namespace sparse_layers
