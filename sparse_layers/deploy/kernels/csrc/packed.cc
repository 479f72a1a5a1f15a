#include "packed.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>

namespace sparse_layers {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed weights are little-endian");

constexpr int kAlignment = 16;  // of every panel, in bytes
constexpr int kLine = 64;       // the alignment of the first panel
constexpr char kMagic[8] = {'S', 'L', 'K', 'E', 'R', 'N', 'E', 'L'};

struct Header {
  char magic[8];
  uint32_t version;
  uint32_t groups, rows, channels, taps;
  Kind kind;  // always float32 in version 1
  uint16_t block_columns;
  uint64_t panel_checksum;
  uint64_t balance;  // makes the words before the first panel add up to zero
};

[[noreturn]] void throw_damaged(const char* how) {
  throw std::invalid_argument(std::string("the packed weight is damaged (") + how +
                              "); restore the file, or call accelerate again");
}

}  // namespace

void throw_out_of_bounds() { throw_damaged("a slice is out of bounds"); }

PackedWeight::PackedWeight(const uint8_t* data, int64_t size) : bytes(size), data_(data) {
  if (size < kLine) throw_damaged("it is cut short");
  if (reinterpret_cast<uintptr_t>(data) % sizeof(uint64_t) != 0) {
    throw std::invalid_argument("the packed weight must start at a multiple of 8 bytes");
  }
  Header header;
  std::memcpy(&header, data, sizeof header);
  if (std::memcmp(header.magic, kMagic, sizeof kMagic) != 0) throw_damaged("it has no signature");
  if (header.version < 1 || header.version > kPackedVersion) {
    throw std::invalid_argument("the packed weight has format version " +
                                std::to_string(header.version) + ", and this release reads up to " +
                                std::to_string(kPackedVersion) +
                                "; upgrade sparse_layers, unless the weight is damaged");
  }
  groups = header.groups, rows = header.rows, channels = header.channels, taps = header.taps;
  kind = header.kind, block_columns = header.block_columns, panel_checksum_ = header.panel_checksum;
  if (kind > (header.version == 1 ? Kind::kFloat32 : Kind::kDepthwise)) {
    throw_damaged("its kind is unknown");
  }
  const auto in_range = [](uint64_t count) { return 0 < count && count <= INT32_MAX; };
  if (!in_range(uint64_t{header.groups} * header.rows) ||
      !in_range(uint64_t{header.taps} * header.channels) ||
      (kind == Kind::kDepthwise && channels != 1)) {
    throw_damaged("its shape is impossible");
  }

  const int64_t panels = groups * panels_per_group();
  const int64_t outputs = groups * rows, table = sizeof header + 8 * (panels + 1);
  const int64_t per_output = kind == Kind::kInt8 ? 2 : kind == Kind::kDepthwise ? taps : 0;
  if (outputs * per_output > size) throw_damaged("it is cut short");
  const int64_t start = (table + 4 * outputs * per_output + kLine - 1) / kLine * kLine;
  if (start > size) throw_damaged("it is cut short");
  const auto* words = reinterpret_cast<const uint64_t*>(data);
  if (std::accumulate(words, words + start / 8, uint64_t{0}) != 0) {
    throw_damaged("its header's checksum is wrong");
  }
  if (kind == Kind::kDepthwise) filters = reinterpret_cast<const float*>(data + table);
  if (kind == Kind::kInt8) {
    scales = reinterpret_cast<const float*>(data + table);
    row_sums = reinterpret_cast<const int32_t*>(scales + outputs);
  }
  directory_ = words + sizeof header / 8;
  const uint64_t* last = directory_ + panels;
  if (*last != static_cast<uint64_t>(size)) throw_damaged("its length is wrong");
  if (*directory_ != static_cast<uint64_t>(start) || !std::is_sorted(directory_, last + 1) ||
      std::any_of(directory_, last + 1, [](uint64_t offset) { return offset % kAlignment != 0; })) {
    throw_damaged("its directory is out of order");
  }
}

void PackedWeight::check(uint64_t checksum) const {
  if (checksum != panel_checksum_) throw_damaged("its checksum is wrong");
}

uint64_t PackedWeight::fingerprint() const {
  // Without a digest, as in earlier releases, the checksums do not show the order of the quads.
  constexpr int64_t kSamples = 16;
  const auto* words = reinterpret_cast<const uint64_t*>(data_);
  uint64_t hash = 0;
  const auto mix = [&](uint64_t word) { hash = (hash ^ word ^ hash >> 32) * 0x9E3779B97F4A7C15; };
  std::for_each(words, words + sizeof(Header) / 8, mix);
  for (int64_t i = 1; i <= kSamples; ++i) mix(words[(bytes / 8 - 1) * i / kSamples]);
  return hash;
}

}  // namespace sparse_layers
