#include "backward_watch.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <set>

#include "pre_hook.h"
#include "sequencer.h"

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
  const int running = torch::autograd::get_current_graph_task_id();
  OpenTasks& open = open_tasks();
  std::unique_lock<std::mutex> lock(open.mutex);
  open.changed.wait_for(lock, std::chrono::seconds(5), [&] {
    return open.ids.upper_bound(running) == open.ids.end();
  });
}

// All sequencers in a graph task share one callback, so that they end together and in one order.
struct BackwardWatch::Task {
  explicit Task(int id) : id(id) {
    const std::lock_guard<std::mutex> lock(open_tasks().mutex);
    open_tasks().ids.insert(id);
  }
  // The callback takes the sequencers away, so any that are left belong to a task that raised.
  ~Task() {
    for (const auto& sequencer : sequencers) {
      sequencer->task_died(id);
    }
    const std::lock_guard<std::mutex> lock(open_tasks().mutex);
    open_tasks().ids.erase(id);
    open_tasks().changed.notify_all();
  }

  int id;
  std::mutex mutex;
  std::vector<std::shared_ptr<Sequencer>> sequencers;
};

std::shared_ptr<BackwardWatch::Task> BackwardWatch::running_task() {
  static std::mutex mutex;
  static std::vector<SeenTask> known;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto gone = [](const SeenTask& task) { return task.alive.expired(); };
  known.erase(std::remove_if(known.begin(), known.end(), gone), known.end());

  const int id = torch::autograd::get_current_graph_task_id();
  for (const SeenTask& task : known) {
    if (task.id == id) {
      return task.alive.lock();
    }
  }
  auto task = std::make_shared<Task>(id);
  known.push_back({id, task});
  torch::autograd::Engine::get_default_engine().queue_callback(
      [task] { Sequencer::task_ended(std::exchange(task->sequencers, {})); });
  return task;
}

void BackwardWatch::observe(Sequencer& sequencer) {
  const int id = torch::autograd::get_current_graph_task_id();
  const auto running = [id](const SeenTask& task) { return task.id == id; };
  if (std::any_of(tasks_.begin(), tasks_.end(), running)) {
    return;
  }
  const std::shared_ptr<Task> task = running_task();
  tasks_.push_back({id, task});
  drop_finished();
  const std::lock_guard<std::mutex> lock(task->mutex);
  task->sequencers.push_back(sequencer.shared_from_this());
}

void BackwardWatch::drop_finished() {
  const auto finished = [](const std::weak_ptr<Enclosing>& weak) {
    const auto enclosing = weak.lock();
    return enclosing && enclosing->finished;
  };
  enclosing_.erase(
      std::remove_if(enclosing_.begin(), enclosing_.end(), finished), enclosing_.end());
}

bool BackwardWatch::task_ended(Sequencer& sequencer) {
  const int id = torch::autograd::get_current_graph_task_id();
  // An expired task here is a nested one whose exception the enclosing node caught.
  const auto over = [id](const SeenTask& task) { return task.id == id || task.alive.expired(); };
  drop_finished();
  const NodePtr enclosing = torch::autograd::get_current_node();
  const bool nested = !std::all_of(tasks_.begin(), tasks_.end(), over) ||
      (enclosing && follow(*enclosing, sequencer));
  if (nested) {
    tasks_.erase(std::remove_if(tasks_.begin(), tasks_.end(), over), tasks_.end());
    return false;
  }
  // A node that we follow has raised, and this backward was taken for the rest of that one.
  TORCH_CHECK(
      enclosing_.empty(),
      "gradbuf: an earlier backward raised inside a checkpointed region, and this one was added "
      "to what it left. Call abort_step() after a backward that raises.");
  return true;
}

bool BackwardWatch::follow(Node& node, Sequencer& sequencer) {
  const auto followed = [&node](const std::weak_ptr<Enclosing>& weak) {
    const auto enclosing = weak.lock();
    return enclosing && enclosing->node == &node;
  };
  if (std::any_of(enclosing_.begin(), enclosing_.end(), followed)) {
    return true;
  }
  const auto enclosing = std::make_shared<Enclosing>(Enclosing{&node});
  const auto resume = [enclosing, weak = sequencer.weak_from_this()] {
    const auto owner = weak.lock();
    if (owner && !std::exchange(enclosing->finished, true)) {
      owner->resume();
    }
  };
  if (node.post_hooks().empty()) {
    using torch::autograd::variable_list;
    node.add_post_hook(
        std::make_unique<torch::autograd::utils::LambdaPostHook>(
            [resume](const variable_list& outputs, const variable_list& /*inputs*/) {
              resume();
              return outputs;
            }));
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
  const auto gone = [](const auto& enclosing) { return enclosing.expired(); };
  return std::any_of(enclosing_.begin(), enclosing_.end(), gone);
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
