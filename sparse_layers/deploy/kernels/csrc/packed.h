// Reading a packed weight, whose layout docs/kernel-internals.md defines. The bytes may be
// damaged, so any offset that passes these checks must be safe to read.
#pragma once

#include <algorithm>
#include <cstdint>

namespace sparse_layers {

constexpr uint32_t kPackedVersion = 2;
constexpr int kPanelRows = 256;   // the range of a one-byte row index
constexpr int kBlockReach = 256;  // the range of a one-byte column index
constexpr int kLanes = 16;        // rows in a slice

// How a weight is stored, and so which kernel multiplies by it.
enum class Kind : uint16_t { kFloat32, kInt8, kDepthwise };

// One weight for each row of a slice. Columns are relative to the slice's first column.
struct Step {
  uint8_t columns[kLanes];
  float values[kLanes];
};

// Eight weights for each row: four in the next eight columns, and four in the eight after those.
struct Window {
  static constexpr int kColumns = 16, kWeights = 8;
  uint32_t columns[kLanes];  // four bits for each weight, the first lowest
  float values[kWeights][kLanes];
};

// Up to 16 rows of a panel, within one block of columns. Its steps or windows follow it.
struct Slice {
  uint32_t first_column;
  uint32_t count;     // of steps or windows
  uint32_t lanes;     // how many of the rows hold any weight
  uint32_t windowed;  // whether it holds windows
  uint8_t rows[kLanes];

  template <typename Part>
  const Part* parts() const {
    return reinterpret_cast<const Part*>(this + 1);
  }
  int64_t bytes() const {
    return sizeof(Slice) + uint64_t{count} * (windowed ? sizeof(Window) : sizeof(Step));
  }
  bool is_bounded() const {
    return count - 1 < (windowed ? kBlockReach / Window::kColumns : kBlockReach);
  }
};

// In an int8 weight, a column is a quad: four input channels, whose weights fill one 32-bit word.
struct QuadStep {
  uint8_t columns[kLanes];
  int32_t values[kLanes];
};

// The next column's quad for each row.
struct DenseStep {
  int32_t values[kLanes];
};

// Up to 16 rows of an int8 panel, within one block of columns. Its steps follow it.
struct QuadSlice {
  uint32_t first_column;
  uint8_t lanes;      // how many of the rows exist
  uint8_t is_dense;   // whether its steps are DenseSteps
  uint8_t is_first;   // whether no earlier slice has these rows
  uint8_t is_last;    // whether no later one has
  uint8_t counts[4];  // the steps that each four rows need, in falling order
  uint32_t digest;    // only makes the checksum depend on the order of the quads
  uint8_t rows[kLanes];

  template <typename Part>
  const Part* parts() const {
    return reinterpret_cast<const Part*>(this + 1);
  }
  int64_t bytes() const {
    return sizeof(QuadSlice) + counts[0] * (is_dense ? sizeof(DenseStep) : sizeof(QuadStep));
  }
  bool is_bounded() const {
    return counts[0] >= counts[1] && counts[1] >= counts[2] && counts[2] >= counts[3];
  }
};

// The slices of up to 256 rows of one group, from the first unread slice on.
struct Panel {
  const uint8_t* begin;
  const uint8_t* end;

  // Returns the next slice and advances, or returns null at the end. Also returns null for a slice
  // that would reach outside the panel, or past `columns` plus one block; finished() is then false.
  template <typename Header = Slice>
  const Header* take(int64_t columns) {
    if (end - begin < int64_t{sizeof(Header)}) return nullptr;
    const Header* slice = reinterpret_cast<const Header*>(begin);
    if (slice->bytes() > end - begin || slice->first_column >= columns || slice->lanes > kLanes ||
        !slice->is_bounded()) {
      return nullptr;
    }
    begin += slice->bytes();
    return slice;
  }
  bool finished() const { return begin == end; }
};

class PackedWeight {
 public:
  // Checks the header and the directory, or throws std::invalid_argument. The panels are checked
  // as they are multiplied, while they are in the cache.
  PackedWeight(const uint8_t* data, int64_t size);

  Kind kind;
  int64_t bytes;
  int64_t groups;
  int64_t rows;                       // outputs of one group
  int64_t channels;                   // inputs of one group
  int64_t taps;                       // kernel positions
  int block_columns;                  // of an int8 weight
  const float* scales = nullptr;      // of an int8 weight: one for each output
  const int32_t* row_sums = nullptr;  // of an int8 weight: the sum of each output's integers
  const float* filters = nullptr;     // of a depthwise weight: [outputs][taps]

  int64_t quads() const { return (channels + 3) / 4; }
  int64_t columns() const { return taps * (kind == Kind::kInt8 ? quads() : channels); }
  int64_t panels_per_group() const {
    return kind == Kind::kDepthwise ? 0 : (rows + kPanelRows - 1) / kPanelRows;
  }
  int rows_of_panel(int64_t index) const {
    return std::min<int64_t>(kPanelRows, rows - index * kPanelRows);
  }
  Panel panel(int64_t group, int64_t index) const {
    const uint64_t* bounds = directory_ + group * panels_per_group() + index;
    return {data_ + bounds[0], data_ + bounds[1]};
  }

  // Throws unless this is the sum of the panels' words.
  void check(uint64_t checksum) const;

  // Returns a number that tells this weight from others, without reading all of it.
  uint64_t fingerprint() const;

 private:
  uint64_t panel_checksum_;
  const uint8_t* data_;
  const uint64_t* directory_;
};

// Throws std::invalid_argument to say that a slice of the packed weight is damaged.
[[noreturn]] void throw_out_of_bounds();

}  // namespace sparse_layers
