#include "collective_queue.h"

#include <c10/util/env.h>

#include <thread>
#include <vector>

namespace sim {
namespace {

struct Started {
  std::mutex mutex;
  std::vector<std::shared_future<void>> collectives;
};

Started& started() {
  static Started* const all = new Started;
  return *all;
}

bool over(const std::shared_future<void>& collective) {
  return collective.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

} // namespace

std::shared_ptr<CollectiveQueue> CollectiveQueue::for_new_communicator() {
  static const auto shared = std::make_shared<CollectiveQueue>();
  const bool strict = c10::utils::get_env("CUDA_DEVICE_MAX_CONNECTIONS") == "1";
  return strict ? shared : std::make_shared<CollectiveQueue>();
}

void CollectiveQueue::drain_all() {
  std::unique_lock<std::mutex> lock(started().mutex);
  const auto collectives = started().collectives;
  lock.unlock();
  for (const auto& collective : collectives) {
    collective.wait();
  }
}

std::shared_future<void> CollectiveQueue::push(std::function<void()> collective) {
  std::promise<void> promise;
  const std::scoped_lock lock(mutex_, started().mutex);
  auto before = std::exchange(last_, promise.get_future().share());
  std::erase_if(started().collectives, over);
  started().collectives.push_back(last_);
  std::thread([before, collective = std::move(collective), promise = std::move(promise)]() mutable {
    if (before.valid()) {
      before.wait();
    }
    try {
      // What it holds is gone by the time anybody hears that it is over.
      std::exchange(collective, nullptr)();
      promise.set_value();
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
  }).detach();
  return last_;
}

} // namespace sim
