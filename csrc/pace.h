// When, during backward, the next bucket of a round may leave.
#pragma once

#include <algorithm>
#include <vector>

#include "roster.h"

namespace gradbuf {

// Where backward has just been.
enum class Stop { kOutput, kAccumulator, kCustomFunction };

class Pace {
 public:
  virtual ~Pace() = default;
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
  virtual void passed(Stop stop, Bucket* touched) = 0;
  virtual bool may_leave(const Bucket& bucket) const = 0;
  virtual void backward_ended() {}
};

// As soon as it is full on this rank.
class AsTheyFill final : public Pace {
 public:
  explicit AsTheyFill(const std::vector<BucketRef>& plan) : plan_(plan) {}

  void passed(Stop /*stop*/, Bucket* touched) override {
    if (touched && touched->full() && touched->position < plan_.size() &&
        &plan_[touched->position].bucket() == touched) {
      furthest_full_ = std::max(furthest_full_, touched->position);
    }
  }
  bool may_leave(const Bucket& bucket) const override {
    const bool overtaken = bucket.firm_waits == 0 && bucket.position < furthest_full_;
    return bucket.full() || overtaken;
  }

 private:
  const std::vector<BucketRef>& plan_;
  // The furthest place in the plan at which a gradient has filled a bucket.
  size_t furthest_full_ = 0;
};

} // namespace gradbuf
