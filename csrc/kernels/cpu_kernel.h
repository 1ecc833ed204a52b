// The accumulate kernel on raw memory. It needs no tensor header, so it compiles in seconds.
#pragma once

#include <cstdint>

namespace gradbuf {

// How a slot's old value enters the new one. kernels/accumulate.py uses the same numbers.
enum class Op : int64_t {
  kOverwrite = 0,  // src / divisor; zero without a source
  kAdd = 1,        // (dst + src) / divisor; a rescale without a source
  kAddDivided = 2, // dst + src / divisor
  kMerge = 3,      // src wherever it differs from what kCast would give
  kMergeZeros = 4, // the same, and wherever src is zero
  // Writes src: dst rounded to src's dtype. What underflows becomes -0, which zero_() never leaves.
  kCast = 5,
  kMultiply = 6,     // dst * divisor
  kMergeAdd = 7,     // kMerge from the copy, and then kAdd
  kMergeAddCast = 8, // the same, and then kCast into the copy
};

enum class Source { kNone, kFloat, kBFloat16, kHalf };

struct Row {
  float* dst;
  void* src;
  void* copy;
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
