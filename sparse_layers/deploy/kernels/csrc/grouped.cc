#include "grouped.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <numeric>

namespace sparse_layers {
namespace {

using Words = std::vector<uint32_t>;
constexpr int kWidestBlock = RowGroup::kDense - 1;
using Support = std::bitset<kWidestBlock>;  // the columns of a block that a row uses
constexpr unsigned kSets = 1 << kMostGroupRows;

// Returns the width of equal blocks, such that a block of a tile fits the first-level cache.
int64_t block_columns_for(int64_t columns, const Grouping& grouping) {
  const int64_t widest = std::min<int64_t>(kWidestBlock, cache_size(1) / grouping.column_bytes);
  const int64_t blocks = (columns + widest - 1) / widest;
  return (columns + blocks - 1) / blocks;
}

// Returns a panel's quads as [rows][columns], or throws.
Words decoded(Panel panel, int rows, int64_t columns) {
  Words quads(rows * columns);
  while (const QuadSlice* slice = panel.take<QuadSlice>(columns)) {
    for (int step = 0; step < slice->counts[0]; ++step) {
      const QuadStep* sparse = slice->is_dense ? nullptr : slice->parts<QuadStep>() + step;
      const int32_t* values = sparse ? sparse->values : slice->parts<DenseStep>()[step].values;
      for (int lane = 0; lane < slice->lanes; ++lane) {
        if (values[lane] == 0) continue;
        const int64_t column = slice->first_column + (sparse ? sparse->columns[lane] : step);
        if (slice->rows[lane] >= rows || column >= columns) throw_out_of_bounds();
        quads[slice->rows[lane] * columns + column] = values[lane];
      }
    }
  }
  if (!panel.finished()) throw_out_of_bounds();
  return quads;
}

// Returns the rows in an order where each `size` of them have about as many columns, so that few
// steps are padded, and have many of those in common.
std::vector<int> matched(const std::vector<Support>& supports, int rows, int size) {
  constexpr int kCandidates = 32;
  std::vector<int> order(rows), counts(rows);
  std::iota(order.begin(), order.end(), 0);
  for (int row : order) counts[row] = supports[row].count();
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return counts[a] > counts[b]; });
  Support used;
  for (int i = 0; i < rows; used |= supports[order[i++]]) {
    if (i % size == 0) {
      used.reset();
      continue;
    }
    int best = i;
    for (int at = i, most = -1; at < std::min(rows, i + kCandidates); ++at) {
      const int shared = (used & supports[order[at]]).count();
      if (shared > most) most = shared, best = at;
    }
    std::rotate(&order[i], &order[best], &order[best] + 1);
  }
  order.resize((rows + size - 1) / size * size, order.back());
  return order;
}

// The steps of one group of rows within one block.
class GroupSteps {
 public:
  explicit GroupSteps(const Grouping& grouping) : grouping_(grouping), all_(1 << grouping.rows) {}

  // `quads` points to the block's first column in each row.
  void write(const int* rows, const uint32_t* const* quads, int width, Words& out) {
    for (auto& entries : by_set_) entries.clear();
    for (int column = 0; column < width; ++column) {
      unsigned set = 0;
      for (int r = 0; r < grouping_.rows; ++r) set |= (quads[r][column] != 0) << r;
      by_set_[set].push_back({column, set});
    }
    RowGroup group = {};
    std::copy_n(rows, grouping_.rows, group.rows);
    float cost = 0;
    for (int level = grouping_.rows; level > 0; --level) {
      cost += cost_of(level, group.steps[level - 1] = even_out(level));
    }
    const bool is_dense = width * grouping_.rows <= cost;
    if (is_dense) group.steps[0] = RowGroup::kDense;
    append(&group, sizeof group, out);
    for (int column = 0; is_dense && column < width; ++column) {
      for (int r = 0; r < grouping_.rows; ++r) out.push_back(quads[r][column]);
    }
    for (int level = 1; !is_dense && level <= grouping_.rows; ++level) {
      for (int step = 0; step < group.steps[level - 1]; ++step) write(level, step, quads, out);
    }
  }

 private:
  static constexpr float kLoopEnd = 5;  // the mispredicted branch, in loads of a column

  // A column, and the rows whose quads this entry multiplies. Its place may have room for more.
  struct Entry {
    int column;
    unsigned rows;
  };

  static void append(const void* data, size_t bytes, Words& out) {
    out.resize(out.size() + bytes / 4);
    std::memcpy(out.data() + out.size() - bytes / 4, data, bytes);
  }

  // Returns the time of a loop, in that of one row's products with one column.
  float cost_of(int level, int steps) const {
    const float column = std::max<float>(level, grouping_.load_cost * (1 + level / 4.f));
    const float ends = steps ? kLoopEnd * grouping_.load_cost : 0;
    return steps * sets_at(level, grouping_.rows) * column + ends;
  }

  // Gives each set of `level` rows the same number of entries, and returns that. A set with too
  // many splits the rest into smaller sets, and one with too few takes entries from those.
  int even_out(int level) {
    size_t total = 0, most = 0;
    for (unsigned set = 1; set < all_; ++set) {
      if (rows_in(set) != level) continue;
      total += by_set_[set].size(), most = std::max(most, by_set_[set].size());
    }
    const size_t sets = sets_at(level, grouping_.rows);
    const bool pays = total * (level - 1) > kLoopEnd;
    const size_t steps = level == 1 ? most : pays ? (total + sets / 2) / sets : 0;
    for (unsigned set = 1; set < all_; ++set) {
      while (rows_in(set) == level && by_set_[set].size() > steps) split(set);
    }
    for (unsigned set = 1; set < all_; ++set) {
      while (rows_in(set) == level && by_set_[set].size() < steps) borrow(set);
    }
    return steps;
  }

  // Turns an entry into one for a single row and one for the others, where there are fewest.
  void split(unsigned set) {
    unsigned single = 0;
    const auto crowd = [&](unsigned one) {
      return by_set_[one].size() + by_set_[set ^ one].size();
    };
    for (unsigned one = 1; one < all_; one *= 2) {
      if (set & one && (!single || crowd(one) < crowd(single))) single = one;
    }
    const int column = by_set_[set].back().column;
    by_set_[set].pop_back();
    for (unsigned part : {single, set ^ single}) by_set_[part].push_back({column, part});
  }

  // Adds an entry from the largest and most crowded part of `set`, or else one of zeros.
  void borrow(unsigned set) {
    unsigned from = 0;
    const auto rank = [&](unsigned part) { return std::pair(rows_in(part), by_set_[part].size()); };
    for (unsigned part = 1; part < set; ++part) {
      if ((part & set) == part && !by_set_[part].empty() && rank(part) > rank(from)) from = part;
    }
    by_set_[set].push_back(from ? by_set_[from].back() : Entry{0, 0});
    if (from) by_set_[from].pop_back();
  }

  void write(int level, int step, const uint32_t* const* quads, Words& out) const {
    uint8_t columns[8] = {}, *column = columns;
    for (unsigned set = 1; set < all_; ++set) {
      if (rows_in(set) == level) *column++ = by_set_[set][step].column;
    }
    append(columns, 4 * column_words(level, grouping_.rows), out);
    for (unsigned set = 1; set < all_; ++set) {
      for (int r = 0; rows_in(set) == level && r < grouping_.rows; ++r) {
        const Entry& entry = by_set_[set][step];
        if (set >> r & 1) out.push_back(entry.rows >> r & 1 ? quads[r][entry.column] : 0);
      }
    }
  }

  const Grouping& grouping_;
  const unsigned all_;
  std::array<std::vector<Entry>, kSets> by_set_;
};

// Appends the groups of one block: `width` columns from `quads` on, in rows that are `pitch` apart.
void write_block(const uint32_t* quads, int64_t pitch, int rows, int width,
                 const Grouping& grouping, Words& out) {
  std::vector<Support> supports(rows);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i) supports[row][i] = quads[row * pitch + i] != 0;
  }
  const std::vector<int> order = matched(supports, rows, grouping.rows);
  GroupSteps steps(grouping);
  for (size_t first = 0; first < order.size(); first += grouping.rows) {
    const uint32_t* starts[kMostGroupRows];
    for (int r = 0; r < grouping.rows; ++r) starts[r] = quads + order[first + r] * pitch;
    steps.write(&order[first], starts, width, out);
  }
}

}  // namespace

GroupedWeight::GroupedWeight(const PackedWeight& weight, const Grouping& grouping)
    : block_columns(block_columns_for(weight.columns(), grouping)) {
  const int64_t columns = weight.columns(), panels = weight.panels_per_group();
  uint64_t checksum = 0;
  for (int64_t index = 0; index < weight.groups * panels; ++index) {
    const Panel panel = weight.panel(index / panels, index % panels);
    const int rows = weight.rows_of_panel(index % panels);
    const Words quads = decoded(panel, rows, columns);
    checksum = std::accumulate(reinterpret_cast<const uint64_t*>(panel.begin),
                               reinterpret_cast<const uint64_t*>(panel.end), checksum);
    starts_.push_back(words_.size());
    for (int64_t first = 0; first < columns; first += block_columns) {
      const int width = std::min(block_columns, columns - first);
      write_block(quads.data() + first, columns, rows, width, grouping, words_);
    }
  }
  weight.check(checksum);
  words_.shrink_to_fit();
}

std::shared_ptr<const GroupedWeight> GroupedCache::of(const PackedWeight& weight,
                                                      const Grouping& grouping) {
  const uint64_t fingerprint = weight.fingerprint();
  const std::lock_guard<std::mutex> lock(mutex_);
  if (grouping_ != &grouping || fingerprint_ != fingerprint) {
    grouped_ = std::make_shared<GroupedWeight>(weight, grouping);
    grouping_ = &grouping, fingerprint_ = fingerprint;
  }
  return grouped_;
}

}  // namespace sparse_layers
