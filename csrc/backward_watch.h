// Finds the end of the outermost backward, and notices when a backward has died.
#pragma once

#include <memory>
#include <vector>

#include "hooks.h"

namespace gradbuf {

// Call when backward() has raised. On a device its task dies on autograd's own thread, perhaps
// later.
void await_failed_tasks();

// Note [The end of backward]
// A callback fires when the graph task that queued it ends, and a nested backward is a task of its
// own. The backward is over when every task that we have seen has ended and no node encloses the
// last one. If one does, a hook on that node gets us into the enclosing task.
// A backward that raises skips its callbacks and destroys them, which expires our weak pointers.
class BackwardWatch {
 public:
  // Call from every hook. The end of the task comes back as Sequencer::task_ended().
  void observe(Sequencer& sequencer);
  // Returns whether the task that is ending is the outermost. That one counts as running until
  // reset(), so an error before then is seen as its death.
  bool task_ended(Sequencer& sequencer);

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

  static std::shared_ptr<Task> running_task();
  bool follow(Node& enclosing, Sequencer& sequencer);
  void drop_finished();

  std::vector<SeenTask> tasks_;
  std::vector<std::weak_ptr<Enclosing>> enclosing_;
};

} // namespace gradbuf
