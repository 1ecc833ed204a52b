#include "sync/agreement.h"

#include <ATen/ATen.h>

namespace gradbuf {
namespace {

constexpr size_t kReasons = 6, kFlags = 4, kExtremes = 8;

} // namespace

at::Tensor blank_message(int64_t size) {
  // A sync may open in inference mode, and be aborted outside it.
  const c10::InferenceMode writable_later(false);
  return at::zeros({size}, at::TensorOptions(at::kInt));
}

void Section::set(Standing standing) const {
  const auto [steps, zeroings, checksum, lineage] = standing;
  const std::array<int32_t, kExtremes> values{steps,  zeroings,  checksum,  lineage,
                                              -steps, -zeroings, -checksum, -lineage};
  std::copy(values.begin(), values.end(), extremes);
}

bool Section::standings_differ() const {
  const int32_t* const negatives = extremes + kExtremes / 2;
  return !std::equal(
      negatives, negatives + kExtremes / 2, extremes,
      [](int32_t negative, int32_t most) { return -negative == most; });
}

Agreement::Agreement(SyncReason reason, std::vector<Shape> wrappers)
    : wrappers_(std::move(wrappers)) {
  size_t size = kReasons;
  for (const Shape& shape : wrappers_) {
    offsets_.push_back(size);
    size += kFlags + kExtremes + shape.buckets + shape.slots;
  }
  message_ = blank_message(static_cast<int64_t>(size));
  data()[static_cast<int32_t>(reason) - 1] = 1;
}

Section Agreement::section(size_t wrapper) const {
  int32_t* const flags = data() + offsets_[wrapper];
  int32_t* const filled = flags + kFlags + kExtremes;
  Use* const use = reinterpret_cast<Use*>(filled + wrappers_[wrapper].buckets);
  return {flags[0], flags[1], flags[2], flags[3], flags + kFlags, filled, use};
}

bool Agreement::needs_roll_call() const {
  for (size_t i = 0; i < wrappers_.size(); ++i) {
    if (const Section part = section(i); part.wanted && part.life == 0 && part.standings_differ()) {
      return true;
    }
  }
  return any(SyncReason::kAbort) || any(SyncReason::kJoined);
}

} // namespace gradbuf
