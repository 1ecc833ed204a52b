// gradbuf's ways of reducing a bucket.
#pragma once

#include "comm/communicator.h"

namespace gradbuf {

// Chooses one. `wire`: the dtype in which gradients travel. `sharded`: only this rank's shard of
// the bucket need hold the sum afterwards.
std::shared_ptr<BucketReduction> launch_reduction(
    const at::Tensor& bucket, at::ScalarType wire, bool sharded, Communicator& comm);

} // namespace gradbuf
