#include "sync/agreement.h"

#include <ATen/ATen.h>

namespace gradbuf {

at::Tensor blank_message(int64_t size) {
  // A sync may open in inference mode, and be aborted outside it.
  const c10::InferenceMode writable_later(false);
  return at::zeros({size}, at::TensorOptions(at::kInt));
}

Agreement::Agreement(int world, std::vector<Shape> wrappers)
    : world_(world), wrappers_(std::move(wrappers)) {
  size_t size = world_;
  for (const Shape& shape : wrappers_) {
    offsets_.push_back(size);
    size += 3 + 3 * world_ + shape.buckets + shape.slots;
  }
  message_ = blank_message(static_cast<int64_t>(size));
}

void Agreement::set_reason(int rank, SyncReason reason) {
  data()[rank] = static_cast<int32_t>(reason);
}

std::vector<int> Agreement::ranks(SyncReason reason) const {
  std::vector<int> found;
  const int32_t* const reasons = data();
  for (size_t rank = 0; rank < world_; ++rank) {
    if (static_cast<SyncReason>(reasons[rank]) == reason) {
      found.push_back(static_cast<int>(rank));
    }
  }
  return found;
}

std::vector<int> Agreement::active_ranks() const {
  std::vector<int> active = ranks(SyncReason::kBackward);
  const std::vector<int> finishing = ranks(SyncReason::kFinish);
  active.insert(active.end(), finishing.begin(), finishing.end());
  std::sort(active.begin(), active.end());
  return active;
}

Section Agreement::section(size_t wrapper) const {
  int32_t* const flags = data() + offsets_[wrapper];
  int32_t* const steps = flags + 3;
  int32_t* const zeroings = steps + world_;
  int32_t* const checksum = zeroings + world_;
  int32_t* const filled = checksum + world_;
  Use* const use = reinterpret_cast<Use*>(filled + wrappers_[wrapper].buckets);
  return {flags[0], flags[1], flags[2], steps, zeroings, checksum, filled, use};
}

} // namespace gradbuf
