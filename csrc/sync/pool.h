// Caps the memory of the gradients that backward has made under shard_grads, and that are not yet
// reduced. Backward pauses while there is too much.
//
// Note [Patience]
// A pause waits for the other ranks to launch a bucket. They may first need this rank to go on, as
// when a collective of the model's lies between the places where two ranks launch it. So it is the
// host that pauses, and never a stream, and only for a while. Going on costs memory and nothing
// else.
#pragma once

#include <chrono>
#include <thread>

#include "sync/member.h"

namespace gradbuf {

// Beside its largest bucket, which may be a single parameter, the pool holds two full ones.
inline bool pool_is_full(const Roster& roster) {
  int64_t total = 0, largest = 0, cap = 0;
  for (const auto& member : roster.members) {
    if (member->staging && member->pass) {
      cap = std::max(cap, member->staging->round_numel());
      for (const Bucket& bucket : member->buffer.buckets) {
        total += bucket.pooled;
        largest = std::max(largest, bucket.pooled);
      }
    }
  }
  return total - largest > 2 * cap;
}

// Whether launching it now, so that later buckets can follow, makes less than half of it late.
inline bool worth_forcing(const BucketRef& ref) {
  int64_t announced = 0, total = 0;
  for (const size_t i : ref.bucket().slots) {
    const Param& param = ref.member->buffer.params[i];
    total += param.slot->param().numel();
    announced += param.forecast.announced() ? param.slot->param().numel() : 0;
  }
  return ref.member->staging && 2 * announced <= total;
}

class Patience {
 public:
  void start_sync() {
    awaited_.reset();
  }

  // Sleeps briefly. Returns false once the bucket at this position has been awaited for too long.
  // `all_began`: every rank is known to be in this sync, so none is merely behind with its data.
  bool pause(size_t position, bool all_began) {
    const Clock::time_point now = Clock::now();
    Clock::duration& limit = all_began ? for_bucket_ : for_start_;
    if (awaited_ != std::pair(position, all_began)) {
      awaited_ = {position, all_began};
      deadline_ = now + limit;
    }
    if (deadline_ && now > *deadline_) {
      // The same would probably happen in every step.
      limit = std::max<Clock::duration>(limit / 4, kLeast);
      deadline_.reset();
    }
    if (deadline_) {
      std::this_thread::sleep_for(kSlice);
    }
    return deadline_.has_value();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kSlice{100}, kLeast{50'000};

  Clock::duration for_start_ = std::chrono::seconds(30), for_bucket_ = std::chrono::seconds(5);
  std::optional<std::pair<size_t, bool>> awaited_;
  std::optional<Clock::time_point> deadline_;
};

} // namespace gradbuf
