// Runs collectives one after another, as a hardware queue does: one that a peer has not joined
// holds up all behind it.
#pragma once

#include <functional>
#include <future>
#include <memory>
#include <mutex>

namespace sim {

class CollectiveQueue {
 public:
  // A communicator's own queue. Under CUDA_DEVICE_MAX_CONNECTIONS=1, the one that all share.
  static std::shared_ptr<CollectiveQueue> for_new_communicator();
  // Blocks until every collective that this rank has started is over.
  static void drain_all();

  std::shared_future<void> push(std::function<void()> collective);

 private:
  std::mutex mutex_;
  std::shared_future<void> last_;
};

} // namespace sim
