// An int8 weight in the order that one path's loops read it. It is made from the packed weight at
// its first use and never stored, so this layout is free to change.
//
// Loads limit the loops, so a few rows are multiplied together, and load a column once for all of
// them that use it. A step at level k has one column for each set of k rows of the group, and then
// the quads of those rows. docs/kernel-internals.md has the reasons.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "packed.h"
#include "caches.h"

namespace sparse_layers {

constexpr int kMostGroupRows = 4;

// What a path's loops ask of the layout.
struct Grouping {
  int rows;          // in a group
  int column_bytes;  // of a full tile
  float load_cost;   // the time to load a vector, over that of a dot product
};

constexpr int rows_in(unsigned set) { return __builtin_popcount(set); }

// Returns the number of sets of `level` rows, which is that of the columns in a step.
constexpr int sets_at(int level, int rows) {
  int sets = 0;
  for (unsigned set = 1; set < 1u << rows; ++set) sets += rows_in(set) == level;
  return sets;
}

// A step starts with its one-byte columns, padded to whole words.
constexpr int column_words(int level, int rows) { return (sets_at(level, rows) + 3) / 4; }

// A group of rows within one block of columns. Its steps follow it, from the lowest level up.
struct RowGroup {
  // In `steps[0]`: the group has no steps, but its rows' quads for each column of the block.
  static constexpr uint8_t kDense = 255;
  uint8_t rows[kMostGroupRows];  // within the panel; the last group may repeat a row
  uint8_t steps[kMostGroupRows];
};

class GroupedWeight {
 public:
  // Throws std::invalid_argument if the packed weight is damaged.
  GroupedWeight(const PackedWeight& weight, const Grouping& grouping);

  int64_t block_columns;

  // Returns a panel's groups, block by block.
  const uint32_t* panel(int64_t index) const { return words_.data() + starts_[index]; }

 private:
  std::vector<uint32_t> words_;
  std::vector<int64_t> starts_;
};

// The grouped form of one packed tensor, which threads may share.
class GroupedCache {
 public:
  // Groups the weight again if its bytes or the path have changed.
  std::shared_ptr<const GroupedWeight> of(const PackedWeight& weight, const Grouping& grouping);

 private:
  std::mutex mutex_;
  std::shared_ptr<const GroupedWeight> grouped_;
  const Grouping* grouping_ = nullptr;
  uint64_t fingerprint_ = 0;
};

}  // namespace sparse_layers
