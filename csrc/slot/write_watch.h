// `param.main_grad`, and whether anyone but gradbuf has written to it.
#pragma once

#include "torch_internals/tensors.h"

namespace gradbuf {

// `main_grad` has a version counter of its own, which only the user's torch operations move.
class WriteWatch {
 public:
  at::Tensor main_grad;

  void follow(const at::Tensor& values) {
    if (main_grad.defined()) {
      // A layer may have kept the provisional one in its forward, as Megatron's do.
      point_at(main_grad, values);
    } else {
      main_grad = independent_alias(values);
      version_ = version_counter_of(main_grad);
    }
    between_passes_ = in_pass_ = counted_ = version_.current_version();
  }

  // Writes are accounted for at two kinds of point: between passes, and inside one.
  bool since_idle() const {
    return version_.current_version() != between_passes_;
  }
  void accept_while_idle() {
    between_passes_ = version_.current_version();
  }
  bool in_pass() const {
    return version_.current_version() != in_pass_;
  }
  void accept_in_pass() {
    in_pass_ = version_.current_version();
  }
  // The number of writes since the last call, or since accept_while_idle() if that came later.
  int64_t take_count() {
    const int64_t now = version_.current_version();
    return now - std::max(std::exchange(counted_, now), between_passes_);
  }

 private:
  c10::VariableVersion version_{/*version=*/0};
  int64_t between_passes_ = 0, in_pass_ = 0, counted_ = 0;
};

} // namespace gradbuf
