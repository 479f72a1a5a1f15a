// Runs the kernels without Paddle, for AddressSanitizer. Each buffer has exactly its own size.
// Usage: sanitized FILE..., where a file holds a case as test_kernel_memory.py writes it. The
// outputs go to FILE.y, or the reason for refusing to standard output.
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "product.h"

using namespace sparse_layers;

template <typename T>
std::vector<T> read(std::ifstream& file, int64_t count) {
  std::vector<T> values(count);
  file.read(reinterpret_cast<char*>(values.data()), count * sizeof(T));
  return values;
}

int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    std::ifstream file(paths[i], std::ios::binary);
    const auto sizes = read<int64_t>(file, 5);
    const int64_t images = sizes[0], inputs = sizes[1], outputs = sizes[2];
    const auto axes = read<Axis>(file, 2);
    const auto packed = read<uint8_t>(file, sizes[4]);
    const auto x = read<float>(file, images * inputs * axes[0].in * axes[1].in);
    std::vector<float> y(images * outputs * axes[0].out * axes[1].out);
    const std::vector<float> scale(outputs, 1), shift(outputs, 0), residual(y.size(), 0);
    try {
      const PackedWeight weight(packed.data(), packed.size());
      if (weight.groups * weight.channels != inputs || weight.groups * weight.rows != outputs ||
          weight.taps != axes[0].kernel * axes[1].kernel) {
        throw std::invalid_argument("another shape");
      }
      compute({weight, images, axes[0], axes[1], sizes[3] != 0, x.data(), scale.data(),
               shift.data(), residual.data(), Activation::kNone, y.data()});
      std::ofstream(paths[i] + std::string(".y"), std::ios::binary)
          .write(reinterpret_cast<char*>(y.data()), y.size() * sizeof(float));
    } catch (const std::invalid_argument& error) {
      std::puts(error.what());
    }
  }
}
