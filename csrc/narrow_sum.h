// Sums a bucket over the ranks in fp32, though it travels in 16 bits. Each rank receives everyone's
// version of its shard and adds them up. Unless sharded, the sums are then gathered, rounded again.
#pragma once

#include "link.h"

namespace gradbuf {

class NarrowSum final : public StagedTransfer {
 public:
  // Ordered after the current stream's work.
  NarrowSum(at::Tensor bucket, at::ScalarType wire, bool sharded, Link& link);
  bool done() override;
  at::Tensor wait() override;

 private:
  enum class Stage { kSwapping, kGathering, kOver };

  void advance();

  at::Tensor bucket_, narrow_;
  bool sharded_;
  Link& link_;
  // All device work is on this stream, which therefore owns the 16-bit copies too.
  std::optional<c10::Stream> stream_;
  Stage stage_ = Stage::kSwapping;
  Transfer transfer_;
};

} // namespace gradbuf
