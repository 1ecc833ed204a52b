// The wrappers of one process group, and the order of their buckets.
#pragma once

#include <memory>
#include <vector>

#include "reducer.h"

namespace gradbuf {

struct BucketRef {
  Reducer* reducer;
  size_t index;

  Bucket& bucket() const {
    return reducer->buckets()[index];
  }
};

// What the ranks of a group have agreed on. It changes only at points that all of them pass.
struct Roster {
  std::vector<std::shared_ptr<Reducer>> reducers;
  std::vector<BucketRef> order;
};

} // namespace gradbuf
