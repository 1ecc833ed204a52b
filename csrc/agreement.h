// The message by which the ranks close a round. It is combined by an element-wise maximum.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace gradbuf {

// Why a rank takes part in a round.
enum class Kind : int32_t { kBackward = 1, kFinish, kAbort, kJoined };

// One wrapper's part. In the arrays by rank, each rank fills in its own element only.
struct Section {
  int32_t& wanted;   // a rank wants its buckets reduced
  int32_t& retired;  // a Reducer::Life
  int32_t& left_out; // a joined rank has not listed it in its Join
  int32_t* updates;  // by rank: how often an optimizer has stepped its weights
  int32_t* zeroings; // by rank: how often it has zeroed its buffer, where that marks a step
  int32_t* checksum; // by rank: of the parameters' strides and the module buffers' shapes
  int32_t* filled;   // by bucket: when its last gradient came, in gradients; 0 if none did
  int32_t* use;      // by slot: a Use
};

at::Tensor blank_message(int64_t size);

class Agreement {
 public:
  struct Shape {
    size_t buckets, slots;
  };

  Agreement(int world, std::vector<Shape> wrappers);

  const at::Tensor& message() const {
    return message_;
  }
  void receive(const at::Tensor& message);

  void set_kind(int rank, Kind kind);
  std::vector<int> ranks(Kind kind) const;
  // The ranks that are in step with their own training loop: neither joined nor aborting.
  std::vector<int> active_ranks() const;
  Section section(size_t wrapper) const;

 private:
  int32_t* data() const {
    return message_.mutable_data_ptr<int32_t>();
  }

  size_t world_;
  std::vector<Shape> wrappers_;
  std::vector<size_t> offsets_;
  at::Tensor message_;
};

} // namespace gradbuf
