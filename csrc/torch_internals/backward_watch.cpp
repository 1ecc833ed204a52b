#include "torch_internals/backward_watch.h"

#include <torch/csrc/autograd/engine.h>

#include <condition_variable>
#include <mutex>
#include <set>

#include "containers.h"

namespace gradbuf {
namespace {

// The ids of the graph tasks that have a Task, until its destructor is through.
struct OpenTasks {
  std::mutex mutex;
  std::condition_variable changed;
  std::set<int> ids;
};

OpenTasks& open_tasks() {
  // Never destroyed, since autograd's threads outlive static objects.
  static OpenTasks& tasks = *new OpenTasks;
  return tasks;
}

} // namespace

void await_failed_tasks() {
  // Later tasks are nested in the running one, if there is any. The limit is for those that are
  // another thread's, and still running.
  const int running = running_task();
  OpenTasks& open = open_tasks();
  std::unique_lock<std::mutex> lock(open.mutex);
  open.changed.wait_for(lock, std::chrono::seconds(5), [&] {
    return open.ids.upper_bound(running) == open.ids.end();
  });
}

// All listeners in a graph task share one callback, so that they end together and in one order.
struct BackwardWatch::Task {
  explicit Task(int id) : id(id) {
    const std::lock_guard<std::mutex> lock(open_tasks().mutex);
    open_tasks().ids.insert(id);
  }
  // The callback takes the listeners away, so any that are left belong to a task that raised.
  ~Task() {
    for (const auto& listener : listeners) {
      listener->task_died(id);
    }
    const std::lock_guard<std::mutex> lock(open_tasks().mutex);
    open_tasks().ids.erase(id);
    open_tasks().changed.notify_all();
  }

  int id;
  std::mutex mutex;
  TaskListener::All listeners;
};

std::shared_ptr<BackwardWatch::Task> BackwardWatch::shared_task() {
  static std::mutex mutex;
  static std::vector<SeenTask> known;
  const std::lock_guard<std::mutex> lock(mutex);
  erase_where(known, [](const SeenTask& task) { return task.alive.expired(); });

  const int id = running_task();
  for (const SeenTask& task : known) {
    if (task.id == id) {
      return task.alive.lock();
    }
  }
  auto task = std::make_shared<Task>(id);
  known.push_back({id, task});
  torch::autograd::Engine::get_default_engine().queue_callback([task] {
    const TaskListener::All all = std::exchange(task->listeners, {});
    all.at(0)->task_ended(all);
  });
  return task;
}

void BackwardWatch::observe(TaskListener& listener) {
  const int id = running_task();
  if (any_of(tasks_, [id](const SeenTask& task) { return task.id == id; })) {
    return;
  }
  const std::shared_ptr<Task> task = shared_task();
  tasks_.push_back({id, task});
  drop_finished();
  const std::lock_guard<std::mutex> lock(task->mutex);
  task->listeners.push_back(listener.shared_from_this());
}

void BackwardWatch::drop_finished() {
  erase_where(enclosing_, [](const std::weak_ptr<Enclosing>& weak) {
    const auto enclosing = weak.lock();
    return enclosing && enclosing->finished;
  });
}

bool BackwardWatch::task_ended(TaskListener& listener) {
  const int id = running_task();
  // An expired task here is a nested one whose exception the enclosing node caught.
  const auto over = [id](const SeenTask& task) { return task.id == id || task.alive.expired(); };
  drop_finished();
  Node* const enclosing = running_node();
  const bool nested = !std::all_of(tasks_.begin(), tasks_.end(), over) ||
      (enclosing && follow(*enclosing, listener));
  if (nested) {
    erase_where(tasks_, over);
    return false;
  }
  // A node that we follow has raised, and this backward was taken for the rest of that one.
  TORCH_CHECK(
      enclosing_.empty(),
      "gradbuf: an earlier backward raised inside a checkpointed region, and this one was added "
      "to what it left. Call abort_step() after a backward that raises.");
  return true;
}

bool BackwardWatch::follow(Node& node, TaskListener& listener) {
  const auto followed = [&node](const std::weak_ptr<Enclosing>& weak) {
    const auto enclosing = weak.lock();
    return enclosing && enclosing->node == &node;
  };
  if (any_of(enclosing_, followed)) {
    return true;
  }
  const auto enclosing = std::make_shared<Enclosing>(Enclosing{&node});
  const auto resume = [enclosing, weak = listener.weak_from_this()] {
    const auto owner = weak.lock();
    if (owner && !std::exchange(enclosing->finished, true)) {
      owner->outer_task_resumed();
    }
  };
  if (node.post_hooks().empty()) {
    node.add_post_hook(post_hook([resume](const auto& /*inputs*/) { resume(); }));
  } else {
    // One of those hooks may be what is running, and then their list must not grow.
    bool has_successor = false;
    for (const auto& edge : node.next_edges()) {
      if (edge.is_valid()) {
        edge.function->add_pre_hook(pre_hook(resume));
        has_successor = true;
      }
    }
    if (!has_successor) {
      return false;
    }
  }
  enclosing_.push_back(enclosing);
  return true;
}

bool BackwardWatch::died() const {
  if (!tasks_.empty()) {
    return tasks_.front().alive.expired();
  }
  return any_of(enclosing_, [](const auto& enclosing) { return enclosing.expired(); });
}

void BackwardWatch::reset() {
  for (const auto& weak : enclosing_) {
    if (const auto enclosing = weak.lock()) {
      enclosing->finished = true;
    }
  }
  tasks_.clear();
  enclosing_.clear();
}

} // namespace gradbuf
