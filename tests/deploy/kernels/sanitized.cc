// Runs the kernels without Paddle, for AddressSanitizer and for other processors. Each buffer has
// exactly its own size.
// Usage: sanitized FILE..., where a file holds a case as kernel_cases.py writes it. The outputs go
// to FILE.y, or the reason for refusing to standard output.
#include <cmath>
#include <cstdio>
#include <deque>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "chain.h"
#include "compute.h"

using namespace sparse_layers;
using Floats = std::vector<float>;
using Sizes = std::vector<int64_t>;

// Reads an array, which follows its length in bytes.
template <typename T>
std::vector<T> read(std::ifstream& file) {
  int64_t bytes = 0;
  file.read(reinterpret_cast<char*>(&bytes), sizeof bytes);
  std::vector<T> values(bytes / sizeof(T));
  file.read(reinterpret_cast<char*>(values.data()), bytes);
  return values;
}

// Without a packed weight, this is max pooling.
void slide(std::ifstream& file, const Sizes& sizes, const Floats& x, Floats& y) {
  const int64_t images = sizes[0], inputs = sizes[1], outputs = sizes[2];
  const auto axes = read<Axis>(file);
  const auto packed = read<uint8_t>(file);
  const Floats ones(outputs, 1), zeros(outputs, 0), residual(y.size(), 0);
  const Epilogue none = {ones.data(),  zeros.data(),    ones.data(),
                         zeros.data(), residual.data(), Activation::kNone};
  if (packed.empty()) {
    return compute(
        Filter{images, inputs, outputs, axes[0], axes[1], x.data(), nullptr, none, y.data()});
  }
  const PackedWeight weight(packed.data(), packed.size());
  if (weight.groups * weight.channels != inputs || weight.groups * weight.rows != outputs ||
      weight.taps != axes[0].kernel * axes[1].kernel) {
    throw std::invalid_argument("another shape");
  }
  GroupedCache cache;
  const bool last = sizes[3] != 0;
  compute(Product{weight, cache, images, axes[0], axes[1], {last, last}, x.data(), none, y.data()});
}

void average(std::ifstream&, const Sizes& sizes, const Floats& x, Floats& y) {
  compute(Means{sizes[0], sizes[1], x.data(), y.data()});
}

void softmax(std::ifstream&, const Sizes& sizes, const Floats& x, Floats& y) {
  compute(Softmax{sizes[0], sizes[1], x.data(), y.data()});
}

void normalize(std::ifstream& file, const Sizes& sizes, const Floats& x, Floats& y) {
  const Floats gamma = read<float>(file), beta = read<float>(file);
  compute(LayerNorm{sizes[0], sizes[1], x.data(), gamma.data(), beta.data(), 1e-2f, y.data()});
}

template <typename T>
Heads<T> heads(T* data, int64_t rows, int64_t columns) {
  return {data, 0, rows * columns, columns, 1};
}

void attend(std::ifstream& file, const Sizes& s, const Floats& q, Floats& y) {
  const Floats k = read<float>(file), v = read<float>(file), mask = read<float>(file);
  compute(Attention{1, s[0], s[1], s[2], s[3], s[4], heads(q.data(), s[1], s[3]),
                    heads(k.data(), s[2], s[3]), heads(v.data(), s[2], s[4]),
                    heads(mask.data(), s[1], s[2]), 1, heads(y.data(), s[1], s[4])});
}

// The sizes are whether the values are tokens, the images, the cache's bytes, and the links.
void run_chain(std::ifstream& file, const Sizes& sizes, const Floats& x, Floats& y) {
  const Floats ones(512, 1), zeros(512, 0);
  const Sizes first = read<int64_t>(file);
  Chain chain = {sizes[0] != 0,
                 sizes[1],
                 {{first[0], first[1], first[2], const_cast<float*>(x.data())}},
                 {},
                 sizes[2]};
  std::deque<std::vector<uint8_t>> arrays;
  std::deque<PackedWeight> weights;
  std::deque<GroupedCache> caches;
  for (int i = 0; i < sizes[3]; ++i) {
    const auto n = read<int>(file);
    const auto axes = read<Axis>(file);
    const Sizes heads = read<int64_t>(file);
    const auto& bytes = arrays.emplace_back(read<uint8_t>(file));
    const float* floats = bytes.empty() ? nullptr : reinterpret_cast<const float*>(bytes.data());
    Link link = {
        static_cast<Link::Kind>(n[0]),
        n[1],
        i + 1,
        n[2],
        n[3],
        n[4],
        axes[0],
        axes[1],
        {ones.data(), zeros.data(), ones.data(), zeros.data(), nullptr, Activation::kNone}};
    if (link.kind == Link::kProduct) {
      link.weight = &weights.emplace_back(bytes.data(), bytes.size()),
      link.cache = &caches.emplace_back();
    } else if (link.kind == Link::kLayerNorm) {
      link.norm = {0, 0, nullptr, floats, floats + n[5], 1e-2f, nullptr};
    } else if (link.kind == Link::kAttention) {
      link.attention = {0,
                        heads[0],
                        heads[1],
                        heads[1],
                        chain.values[n[1]].channels / heads[0],
                        n[5] / heads[0],
                        {},
                        {},
                        {},
                        {floats, heads[2], heads[3], heads[4], heads[5]},
                        0.3f,
                        {}};
    }
    chain.links.push_back(link);
    chain.values.push_back(
        {n[5], axes[0].out, axes[1].out, i + 1 == sizes[3] ? y.data() : nullptr});
  }
  const ChainRun run(chain);
  Floats memory(run.floats(), NAN);
  run.run(memory.data());
}

int main(int count, char** paths) {
  constexpr decltype(&slide) kJobs[] = {slide, average, normalize, attend, softmax, run_chain};
  for (int i = 1; i < count; ++i) {
    std::ifstream file(paths[i], std::ios::binary);
    const Sizes job_and_outputs = read<int64_t>(file), sizes = read<int64_t>(file);
    const Floats x = read<float>(file);
    Floats y(job_and_outputs[1]);
    try {
      kJobs[job_and_outputs[0]](file, sizes, x, y);
      std::ofstream(paths[i] + std::string(".y"), std::ios::binary)
          .write(reinterpret_cast<char*>(y.data()), y.size() * sizeof(float));
    } catch (const std::invalid_argument& error) {
      std::puts(error.what());
    }
  }
}
