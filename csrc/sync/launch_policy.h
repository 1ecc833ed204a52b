// When, during backward, the next bucket of a sync may be launched.
#pragma once

#include "sync/member.h"

namespace gradbuf {

// Where backward has just been.
enum class GraphPoint { kOutput, kAccumulateGrad, kCustomFunction };

class LaunchPolicy {
 public:
  virtual ~LaunchPolicy() = default;
  // Its part of the opening message, of one size on all ranks, and the maximum that comes back.
  virtual std::vector<int32_t> proposal() const {
    return {};
  }
  virtual void agree(const int32_t* /*maximum*/) {}
  // Whether backward must now wait for that message, and for a comm hook's earlier bucket.
  virtual bool cannot_put_off() const {
    return false;
  }

  // `touched` has just had a gradient, or is null.
  virtual void passed(GraphPoint point, Bucket* touched) = 0;
  virtual bool may_launch(const Bucket& bucket) const = 0;
  virtual void backward_ended() {}
};

// As soon as it is ready on this rank.
class LaunchWhenReady final : public LaunchPolicy {
 public:
  explicit LaunchWhenReady(const std::vector<BucketRef>& plan) : plan_(plan) {}

  void passed(GraphPoint /*point*/, Bucket* touched) override {
    if (touched && touched->ready() && touched->position < plan_.size() &&
        &plan_[touched->position].bucket() == touched) {
      furthest_ready_ = std::max(furthest_ready_, touched->position);
    }
  }
  bool may_launch(const Bucket& bucket) const override {
    const bool overtaken = bucket.firm_waits == 0 && bucket.position < furthest_ready_;
    return bucket.ready() || overtaken;
  }

 private:
  const std::vector<BucketRef>& plan_;
  // The furthest place in the plan at which a gradient has made a bucket ready.
  size_t furthest_ready_ = 0;
};

} // namespace gradbuf
