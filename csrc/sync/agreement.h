// The message by which the ranks close a sync. It is combined by an element-wise maximum, and its
// size does not depend on the number of ranks.
#pragma once

#include "slot/slot.h"

namespace gradbuf {

// Why a rank takes part in a sync.
enum class SyncReason : int32_t {
  kBackward = 1,
  kFinish,
  kAbort,
  kJoined,
  kAccumulating, // in a backward under no_sync(); see Note [Microbatches]
  kWaiting,      // at the end of its last backward, while others are accumulating
  kGoingAhead,
};

// What must be equal for a wrapper on all ranks that train it.
struct Standing {
  int32_t steps = 0;    // how often an optimizer has stepped its weights
  int32_t zeroings = 0; // how often its buffer was zeroed, where that marks a step
  int32_t checksum = 0; // of the parameters' strides and the module buffers' shapes
  int32_t lineage = 0;  // of all slots; see Note [Lineage]
};

// One wrapper's part.
struct Section {
  int32_t& wanted;   // a rank wants its buckets reduced
  int32_t& life;     // a Reducer::Life
  int32_t& left_out; // a joined rank has not listed it in its Join
  int32_t& unasked;  // a rank's backward is under its no_sync(); see Note [Microbatches]
  int32_t* extremes; // its Standing, and then the negative of that, whose maximum shows the least
  int32_t* filled;   // by bucket: when its last gradient came, in gradients; 0 if none did
  Use* use;          // by slot

  void set(Standing standing) const;
  bool standings_differ() const;
};

at::Tensor blank_message(int64_t size);

class Agreement {
 public:
  struct Shape {
    size_t buckets, slots;
  };

  Agreement(SyncReason reason, std::vector<Shape> wrappers);

  const at::Tensor& message() const {
    return message_;
  }
  void receive(const at::Tensor& message) {
    message_ = message.cpu();
  }

  bool any(SyncReason reason) const {
    return data()[static_cast<int32_t>(reason) - 1];
  }
  Section section(size_t wrapper) const;
  // Whether the ranks must also say who is who, in a RollCall.
  bool needs_roll_call() const;

 private:
  int32_t* data() const {
    return message_.mutable_data_ptr<int32_t>();
  }

  std::vector<Shape> wrappers_;
  std::vector<size_t> offsets_;
  at::Tensor message_;
};

} // namespace gradbuf
