// A pass lasts from reading `.grad` into the slots until publishing it again. Usually that is one
// backward, during which gradients go into their slots and buckets become ready.
#pragma once

#include "reducer/buffer.h"

namespace gradbuf {

class Pass {
 public:
  enum class Kind {
    kReading, // of `.grad` alone: no gradient will come
    kLocal,
    kSync,
  };

  // The slots must be open. `divisor` applies once the pass syncs.
  Pass(Kind kind, Buffer& buffer, int64_t divisor, bool hooked, bool publishes_grad);

  Kind kind;
  // Whether this rank's backward has asked for the sync; see Note [Microbatches].
  bool asked = false;
  // Whether a comm hook reduces its buckets. Such a hook divides by the number of ranks itself.
  const bool hooked;

  // Starts each bucket's count of the gradients that the running graph will bring.
  void expect_gradients(bool cautious);
  // Takes `offered`, or if that is null the gradient that AccumulateGrad has just stored. `number`
  // counts the gradients of this backward. Returns the slot's bucket, if it has one.
  Bucket* accumulate(size_t slot, const at::Tensor* offered, bool had_gradient, int32_t number);
  // Finds writes to `main_grad` that no hook has followed.
  void check_direct_writes();
  // Zero-fills and divides whatever in the bucket still needs it, and flushes the queue.
  void prepare(Bucket& bucket, Bucket::State when);
  // `uses`: by slot, the maximum over the ranks. Null if this rank's own use decides.
  void publish(const Use* uses);

 private:
  int64_t divisor() const {
    return kind == Kind::kSync && !hooked ? divisor_ : 1;
  }
  void check_direct_write(Param& param);
  void accept_direct_write(size_t slot, bool had_gradient, at::Tensor& grad);
  std::string undeclared_write(const Slot& slot) const;

  Buffer& buffer_;
  WriteQueue& queue_;
  int64_t divisor_;
  bool publishes_grad_;
  // The graph that expect_gradients() has looked at.
  int opening_task_ = kNoTask;
  GradProducers producers_;
};

} // namespace gradbuf
