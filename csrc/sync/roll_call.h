// Each rank's reason and Standings. It grows with the ranks, so it follows only an agreement that
// has shown a rank to be out of the ordinary. Each rank fills in its own row.
#pragma once

#include <map>

#include "sync/agreement.h"

namespace gradbuf {

class RollCall {
 public:
  RollCall(int rank, int world, SyncReason reason, const std::vector<Standing>& wrappers)
      : world_(world),
        width_(1 + kFields * wrappers.size()),
        message_(blank_message(static_cast<int64_t>(world * width_))) {
    int32_t* value = row(rank);
    *value++ = static_cast<int32_t>(reason);
    for (const auto [steps, zeroings, checksum, lineage] : wrappers) {
      for (const int32_t field : {steps, zeroings, checksum, lineage}) {
        *value++ = field;
      }
    }
  }

  const at::Tensor& message() const {
    return message_;
  }
  void receive(const at::Tensor& message) {
    message_ = message.cpu();
  }

  std::vector<int> ranks(std::initializer_list<SyncReason> reasons) const {
    std::vector<int> found;
    for (int rank = 0; rank < world_; ++rank) {
      if (std::count(reasons.begin(), reasons.end(), static_cast<SyncReason>(*row(rank))) > 0) {
        found.push_back(rank);
      }
    }
    return found;
  }
  // The ranks that are in step with their own training loop: neither joined nor aborting.
  std::vector<int> active_ranks() const {
    return ranks({SyncReason::kBackward, SyncReason::kFinish, SyncReason::kWaiting});
  }
  // Of the active ranks.
  std::map<int, Standing> standings(size_t wrapper) const {
    std::map<int, Standing> by_rank;
    for (const int rank : active_ranks()) {
      const int32_t* const fields = row(rank) + 1 + kFields * wrapper;
      by_rank[rank] = {fields[0], fields[1], fields[2], fields[3]};
    }
    return by_rank;
  }

 private:
  static constexpr size_t kFields = 4;

  int32_t* row(int rank) const {
    return message_.mutable_data_ptr<int32_t>() + rank * width_;
  }

  int world_;
  size_t width_;
  at::Tensor message_;
};

} // namespace gradbuf
