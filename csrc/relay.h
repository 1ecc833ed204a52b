// An element-wise maximum over many ranks, as one all-to-all in each of several small Gloo groups.
#pragma once

#include "link.h"

namespace gradbuf {

// Each stage is started by the thread that completed the one before. Were that left to whoever
// waits, a rank that is waiting in another process group would hold this one up.
class Relay final : public c10d::Work {
 public:
  // `message` is int32 on the CPU, and becomes the result. The groups must outlive the work.
  static c10::intrusive_ptr<Relay> start(const std::vector<Group>& groups, at::Tensor message);

 private:
  struct Stage {
    // Not an owner: a group that lost its last reference on its own thread would join that thread.
    c10d::ProcessGroup* group;
    at::Tensor sent, received;
  };

  void send(size_t stage);
  void arrived(size_t stage);

  at::Tensor message_;
  std::vector<Stage> stages_;
};

} // namespace gradbuf
