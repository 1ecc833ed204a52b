// Finds the end of the outermost backward, and notices when a backward has died.
#pragma once

#include "torch_internals/hooks.h"

namespace gradbuf {

// Call when backward() has raised. On a device its task dies on autograd's own thread, perhaps
// later.
void await_failed_tasks();

// Is told when graph tasks end or die. There is one for each process group.
class TaskListener : public std::enable_shared_from_this<TaskListener> {
 public:
  using All = std::vector<std::shared_ptr<TaskListener>>;

  virtual ~TaskListener() = default;
  // A nested backward is over, and the one around it goes on.
  virtual void outer_task_resumed() = 0;
  virtual void task_died(int task) = 0;
  // Called on one of the task's listeners, for all of them.
  virtual void task_ended(const All& listeners) = 0;
};

// Note [The end of backward]
// A callback fires when the graph task that queued it ends, and a nested backward is a task of its
// own. The backward is over when every task that we have seen has ended and no node encloses the
// last one. If one does, a hook on that node gets us into the enclosing task.
// A backward that raises skips its callbacks and destroys them, which expires our weak pointers.
class BackwardWatch {
 public:
  // Call from every hook. The end of the task comes back as TaskListener::task_ended().
  void observe(TaskListener& listener);
  // Returns whether the task that is ending is the outermost. That one counts as running until
  // reset(), so an error before then is seen as its death.
  bool task_ended(TaskListener& listener);

  // Whether a backward was seen that has neither ended nor died.
  bool running() const {
    return (!tasks_.empty() || !enclosing_.empty()) && !died();
  }
  bool died() const;
  void reset();

 private:
  struct Task;
  struct SeenTask {
    int id;
    std::weak_ptr<Task> alive;
  };
  struct Enclosing {
    Node* node;
    bool finished = false;
  };

  static std::shared_ptr<Task> shared_task();
  bool follow(Node& enclosing, TaskListener& listener);
  void drop_finished();

  std::vector<SeenTask> tasks_;
  std::vector<std::weak_ptr<Enclosing>> enclosing_;
};

} // namespace gradbuf
