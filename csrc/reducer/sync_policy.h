// Decides whether a backward syncs. As with torch's DDP, its forward does: one under no_sync()
// gives a local backward. Without a forward, and as with Megatron's DDP, `require_sync` does as it
// is now.
#pragma once

#include "reducer/options.h"
#include "torch_internals/hooks.h"

namespace gradbuf {

class SyncPolicy {
 public:
  SyncPolicy(Options& options, bool forward_decides)
      : options_(options), forward_decides_(forward_decides) {}

  OutputMarks outputs;

  // `forward` is outputs.sync_in_running_graph().
  bool opening_graph_syncs(std::optional<bool> forward) {
    flag_decides_ = !(forward_decides_ && forward.has_value());
    asked_task_ = running_task();
    const bool asked = flag_decides_ ? options_.require_sync.load() : *forward;
    return options_.sync_next_backward.exchange(false) || asked;
  }

  // Gradient caching replays chunks by nested backwards inside one hook, and only the last is
  // outside no_sync(). They are all one pass, which the first of them opened. Each is asked once.
  bool nested_graph_syncs() {
    if (std::exchange(asked_task_, running_task()) == running_task()) {
      return false;
    }
    // A checkpointed region has no marks, and the flag must not overrule the forward around it.
    const std::optional<bool> forward = outputs.sync_in_running_graph();
    return forward_decides_ && forward ? *forward : flag_decides_ && options_.require_sync;
  }

 private:
  Options& options_;
  bool forward_decides_, flag_decides_ = false;
  int asked_task_ = kNoTask;
};

} // namespace gradbuf
