// Sharing work among OpenMP's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>

#ifdef _OPENMP
extern "C" int omp_get_max_threads();  // Clang is often installed without omp.h
#else
inline int omp_get_max_threads() { return 1; }
#endif

namespace sparse_layers {

inline thread_local bool has_share = false;  // whether this thread runs its part of shared work

// Returns how many threads are worth waking for this much work. Waking one costs about as much as
// multiplying kWorkPerThread bytes of weight by one vector, or as one pass over that many bytes.
inline int64_t threads_for(int64_t work) {
  constexpr int64_t kWorkPerThread = 1 << 16;
  return has_share ? 1 : std::clamp<int64_t>(work / kWorkPerThread, 1, omp_get_max_threads());
}

// Calls `job(thread, first, end)` on each thread, with its share of `units`. Throws what one threw.
template <typename Job>
void share(int64_t units, int64_t threads, Job job) {
  if (threads == 1) return job(0, 0, units);
  std::exception_ptr error;
#pragma omp parallel for num_threads(threads)
  for (int64_t thread = 0; thread < threads; ++thread) {
    has_share = true;
    try {
      job(thread, units * thread / threads, units * (thread + 1) / threads);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
    has_share = false;
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace sparse_layers
