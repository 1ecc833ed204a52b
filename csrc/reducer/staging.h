// How a reducer under shard_grads reduces its buckets. All its slots are StagedSlots, and a
// bucket's `flat` is only this rank's shard.
#pragma once

#include <set>

#include "comm/staged_reduction.h"
#include "containers.h"
#include "reducer/buffer.h"
#include "slot/staged_slot.h"

namespace gradbuf {

inline StagedSlot& staged_slot(const Buffer& buffer, size_t index) {
  return dynamic_cast<StagedSlot&>(buffer.slot(index));
}

class Staging {
 public:
  explicit Staging(StagingRules rules) : rules_(rules) {}

  int64_t round_numel() const {
    return rules_.round_numel;
  }

  // The communicator must be free.
  std::shared_ptr<BucketReduction> launch(Buffer& buffer, Bucket& bucket, Communicator& comm) {
    StagedBucket staged = gathered(buffer, bucket, comm, &StagedSlot::take_held);
    bucket.pooled = std::max(bucket.pooled, staged.parts.back().offset + staged.parts.back().numel);
    return start(std::move(staged), rules_, comm);
  }

  // Once the buckets are back. A bucket with a late gradient on any rank is reduced again, in fp32.
  void finish_sync(Buffer& buffer, const Use* uses, Communicator& comm) {
    for (Bucket& bucket : buffer.buckets) {
      if (any_of(bucket.slots, [uses](size_t i) { return uses[i] >= Use::kLate; })) {
        StagedBucket late = gathered(buffer, bucket, comm, &StagedSlot::take_extra);
        late.dtype = at::kFloat;
        comm.wait_until_free();
        start(std::move(late), {rules_.round_numel, rules_.divisor, at::kFloat}, comm)->wait();
      }
      for (const size_t i : bucket.slots) {
        if (uses[i] >= Use::kUsed) {
          staged_slot(buffer, i).note_event(kSynced);
        }
        if (uses[i] == Use::kTooWide) {
          staged_slot(buffer, i).widen();
        }
      }
    }
  }

  // See Reducer::rehearse(). Adding zeros changes no shard.
  void rehearse(Buffer& buffer, Communicator& comm) {
    std::set<std::tuple<int64_t, Bounds, at::ScalarType>> kinds;
    for (Bucket& bucket : buffer.buckets) {
      StagedBucket zeros = gathered(buffer, bucket, comm, nullptr);
      for (const at::ScalarType dtype : {at::ScalarType(zeros.dtype), at::kFloat}) {
        zeros.dtype = dtype;
        if (kinds.emplace(zeros.uneven.empty() ? zeros.shard.numel() : 0, zeros.uneven, dtype)
                .second) {
          comm.wait_until_free();
          start(zeros, rules_, comm)->wait();
        }
      }
    }
  }

 private:
  // The event of Note [Lineage].
  static constexpr size_t kSynced = 1;

  static StagedBucket gathered(
      const Buffer& buffer,
      const Bucket& bucket,
      const Communicator& comm,
      at::Tensor (StagedSlot::*take)()) {
    const int64_t shard_start =
        bucket.uneven.empty() ? comm.rank() * bucket.flat.numel() : bucket.uneven[comm.rank()];
    StagedBucket staged{
        bucket.flat, bucket.uneven, {}, staged_slot(buffer, bucket.slots[0]).dtype()};
    for (size_t i = 0; i < bucket.slots.size(); ++i) {
      StagedSlot& slot = staged_slot(buffer, bucket.slots[i]);
      staged.parts.push_back(
          {shard_start + bucket.offsets[i], slot.numel(), take ? (slot.*take)() : at::Tensor()});
      staged.dtype = slot.dtype() == staged.dtype ? staged.dtype : at::kFloat;
    }
    return staged;
  }

  std::shared_ptr<StagedReduction> start(
      StagedBucket bucket, StagingRules rules, Communicator& comm) {
    auto reduction = std::make_shared<StagedReduction>(std::move(bucket), rules, latest_, comm);
    latest_ = reduction;
    return reduction;
  }

  const StagingRules rules_;
  std::weak_ptr<StagedReduction> latest_;
};

} // namespace gradbuf
