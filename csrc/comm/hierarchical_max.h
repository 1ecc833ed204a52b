// An element-wise maximum over many ranks, as one collective in each of several small Gloo groups.
#pragma once

#include <atomic>

#include "comm/communicator.h"

namespace gradbuf {

// Each level is started by the thread that completed the one before. Were that left to whoever
// waits, a rank that is waiting in another process group would hold this one up. A failure is
// passed on too, since most ranks have no connection to the one that died.
class HierarchicalMax final : public c10d::Work {
 public:
  // `message` is int32 on the CPU, and becomes the result. The groups must outlive the work.
  static c10::intrusive_ptr<HierarchicalMax> start(
      const std::vector<Group>& groups, at::Tensor message);

  bool wait(std::chrono::milliseconds timeout) override;
  // No further level starts.
  void abort() override {
    abandoned_ = true;
  }

 private:
  struct Level {
    // Not an owner: a group that lost its last reference on its own thread would join that thread.
    c10d::ProcessGroup* group;
    // A row is the message, and then whether a level has failed.
    at::Tensor sent, received;
    // It holds Python objects of the thread that started it; see Note [Abandoned collectives].
    gradbuf::Work work;
  };

  void send(size_t level);
  void ended(size_t level, std::exception_ptr error);

  at::Tensor message_;
  std::vector<Level> levels_;
  std::exception_ptr error_;
  std::atomic<bool> abandoned_{false};
};

} // namespace gradbuf
