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

// In elements.
struct PoolLoad {
  int64_t total = 0, largest_bucket = 0, bucket_cap = 0;
};

inline PoolLoad pool_load(const Roster& roster) {
  PoolLoad load;
  for (const auto& member : roster.members) {
    if (member->staging && member->pass) {
      load.bucket_cap = std::max(load.bucket_cap, member->staging->round_numel());
      for (const Bucket& bucket : member->buffer.buckets) {
        load.total += bucket.pooled;
        load.largest_bucket = std::max(load.largest_bucket, bucket.pooled);
      }
    }
  }
  return load;
}

// Beside its largest bucket, which may be a single parameter, the pool holds two full ones.
inline bool pool_is_full(const Roster& roster) {
  const PoolLoad load = pool_load(roster);
  return load.total - load.largest_bucket > 2 * load.bucket_cap;
}

// Whether to launch it before it is ready, so that later buckets can follow. A late gradient is
// held too, so all that this makes late in a sync, `made_late`, must stay below what is waiting.
inline bool worth_forcing(const BucketRef& ref, const Roster& roster, int64_t& made_late) {
  int64_t announced = 0;
  for (const size_t i : ref.bucket().slots) {
    const Param& param = ref.member->buffer.params[i];
    announced += param.forecast.announced() ? param.slot->param().numel() : 0;
  }
  const bool worth = ref.member->staging &&
      (announced <= ref.bucket().pooled || 2 * (made_late + announced) <= pool_load(roster).total);
  made_late += worth ? announced : 0;
  return worth;
}

class Patience {
 public:
  void start_sync() {
    awaited_.reset();
    if (!std::exchange(ran_out_, false)) {
      for_start_ = std::min<Clock::duration>(2 * for_start_, kForStart);
      for_bucket_ = std::min<Clock::duration>(2 * for_bucket_, kForBucket);
    }
  }

  // Sleeps briefly. Returns false once the bucket at this position has been awaited for too long.
  // `all_began`: no rank is known to be still outside this sync, as one that evaluates or saves is.
  bool pause(size_t position, bool all_began, const Communicator& comm) {
    const Clock::time_point now = Clock::now();
    Clock::duration& limit = all_began ? for_bucket_ : for_start_;
    if (awaited_ != std::pair(position, all_began)) {
      awaited_ = {position, all_began};
      began_ = reported_ = now;
      pausing_ = true;
    }
    if (pausing_ && now - began_ > limit) {
      // The same will probably happen in the next step.
      limit = std::max<Clock::duration>(limit / 4, kLeast);
      pausing_ = false;
      ran_out_ = true;
    }
    if (pausing_ && !all_began && now - reported_ > kBetweenReports) {
      reported_ = now;
      comm.still_waiting(std::chrono::duration<double>(now - began_).count());
    }
    if (pausing_) {
      std::this_thread::sleep_for(kSlice);
    }
    return pausing_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::microseconds kSlice{100}, kLeast{50'000}, kBetweenReports{200'000};
  static constexpr std::chrono::seconds kForStart{300}, kForBucket{5};

  Clock::duration for_start_ = kForStart, for_bucket_ = kForBucket;
  std::optional<std::pair<size_t, bool>> awaited_;
  Clock::time_point began_, reported_;
  bool pausing_ = false, ran_out_ = false;
};

} // namespace gradbuf
