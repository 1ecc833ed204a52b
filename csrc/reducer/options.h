// What Python may set on a reducer at any time, without the lock.
#pragma once

#include <atomic>

namespace gradbuf {

enum class Joining { kNo, kDivideByWorld, kDivideByActive };

struct Options {
  std::atomic<bool> require_sync{true};
  // Overrules the forward. It lasts until the next backward, forward or finish.
  std::atomic<bool> sync_next_backward{false};
  std::atomic<bool> has_comm_hook{false};
  std::atomic<bool> has_buffers{false};
  std::atomic<bool> sharded{false};
  std::atomic<Joining> joining{Joining::kNo};
  // Of a stepping optimizer's settings, or 0. The opening message compares those that are not 0.
  std::atomic<int32_t> step_checksum{0};
  std::atomic<bool> step_checksums_differ{false};
  // As the last opening message showed; see Note [Going ahead].
  std::atomic<bool> others_went_ahead{false};
  // Nothing reads the gradients before a finish, so backward's stream need not wait for them.
  std::atomic<bool> finishes_later{false};
};

} // namespace gradbuf
