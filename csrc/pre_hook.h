#pragma once

#include <torch/csrc/autograd/function_hook.h>

#include <memory>

namespace gradbuf {

// A node pre-hook that calls `call()` and leaves the gradients alone.
template <typename Call>
std::unique_ptr<torch::autograd::FunctionPreHook> pre_hook(Call call) {
  struct Hook final : torch::autograd::FunctionPreHook {
    explicit Hook(Call call) : call(std::move(call)) {}
    torch::autograd::variable_list operator()(const torch::autograd::variable_list& in) override {
      call();
      return in;
    }
    Call call;
  };
  return std::make_unique<Hook>(std::move(call));
}

} // namespace gradbuf
