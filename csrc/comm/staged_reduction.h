// Reduces a bucket of which no rank has the whole, and adds the mean to each rank's shard.
//
// It goes in *rounds*. Seen as one row for each rank, the bucket is cut into columns, so that a
// round's memory does not grow with the largest parameter. Each round packs its columns, sums them
// in one or two *hops*, and divides.
#pragma once

#include "comm/communicator.h"

namespace gradbuf {

struct StagedBucket {
  struct Part {
    int64_t offset, numel;
    // Flat and undivided. Undefined stands for zeros.
    at::Tensor gradient;
  };

  // This rank's, in fp32.
  at::Tensor shard;
  // Empty if all ranks' shards are equal.
  Bounds uneven;
  // In the order of their offsets.
  std::vector<Part> parts;
  // Holds every part exactly, on every rank.
  at::ScalarType dtype;
};

struct StagingRules {
  // The most elements that a round packs.
  int64_t round_numel;
  int64_t divisor;
  // For what would otherwise travel in fp32 between nodes.
  at::ScalarType wire;
};

class StagedReduction final : public BucketReduction {
 public:
  // `previous`: the reduction before it, if any.
  StagedReduction(
      StagedBucket bucket,
      StagingRules rules,
      std::weak_ptr<StagedReduction> previous,
      Communicator& comm);

  bool launched_all() override;
  bool free_scratch(bool may_wait) override;
  bool has_left_device() const override {
    return !end_ || end_->query();
  }
  at::Tensor wait() override;

 private:
  struct Hop {
    enum class Kind { kSum, kToOwners } kind;
    Among among;
    at::ScalarType dtype;
  };

  int64_t columns() const {
    return std::min(round_width_, width_ - column_);
  }
  // The elements of the bucket that this round sums on that rank.
  std::pair<int64_t, int64_t> summed_by(int rank) const;
  // Those of them that this rank owns.
  std::pair<int64_t, int64_t> owned_of(int rank) const;
  void advance_without_blocking();
  // Finishes the hop in flight, and starts the next.
  void advance();
  at::Tensor pack();
  void start(const Hop& hop);
  void finish(const Hop& hop);
  void add_to_shard();

  StagedBucket bucket_;
  const StagingRules rules_;
  std::weak_ptr<StagedReduction> previous_;
  Communicator& comm_;
  // All device work is on this stream, which therefore owns each round's memory too.
  std::optional<c10::Stream> stream_;
  std::vector<Hop> hops_;
  int64_t width_, round_width_, column_ = 0;

  // The running round: what this rank has of it so far, and where it stands.
  at::Tensor values_;
  size_t hop_ = 0;
  bool divided_ = false;
  std::optional<Handle> in_flight_;

  bool over_ = false;
  std::optional<c10::Event> end_;
};

} // namespace gradbuf
