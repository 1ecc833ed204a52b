// The accumulate kernel on raw memory. It includes nothing of torch, so it compiles in a second.
#pragma once

#include <cstdint>

namespace gradbuf {

// How a slot's old value enters the new one. kernels/accumulate.py uses the same numbers.
enum class Op : int64_t {
  kOverwrite = 0,  // src / divisor; zero without a source
  kAdd = 1,        // (dst + src) / divisor; a rescale without a source
  kAddDivided = 2, // dst + src / divisor
  kMerge = 3,      // src wherever it is zero or differs from dst rounded to src's dtype
};

enum class Source { kNone, kFloat, kBFloat16, kHalf };

struct Row {
  float* dst;
  const void* src;
  Source source;
  Op op;
  float divisor;
  // Write around the cache: right for a tensor too large to be there when it is next read.
  bool streaming;
};

enum class Isa { kPortable, kAvx2 };

Isa best_isa();

// Applies the row to its elements [begin, end).
void run_row(Isa isa, const Row& row, int64_t begin, int64_t end);

} // namespace gradbuf
