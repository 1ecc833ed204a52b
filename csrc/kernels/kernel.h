// The ways of applying writes to the buffer.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "kernels/cpu_kernel.h"

namespace gradbuf {

// `dst` is dense. `src` is undefined, or fits() it. A Kernel takes only an fp32 `dst`.
struct Write {
  at::Tensor dst;
  at::Tensor src;
  Op op;
  int64_t divisor;
  // For kMergeAdd and kMergeAddCast, which need `src` too. It has the dtype and layout of `src`.
  at::Tensor copy = {};
};

Source source_of(at::ScalarType dtype);

// Whether fp32 cannot hold its values. Such a parameter's gradient is summed in its own dtype.
inline bool is_wide(at::ScalarType dtype) {
  return dtype == at::kDouble || dtype == at::kComplexFloat || dtype == at::kComplexDouble;
}

// In place of a Kernel, for a `dst` that is_wide(). It runs on the current stream.
void write_wide(const Write& write);

// Collectives and comm hooks take a complex number as two real ones.
at::Tensor as_real(const at::Tensor& tensor);

// Calls run(begin, end) for ranges of a dense CPU tensor's elements, of at least `grain` each.
void run_on_torch_threads(
    const at::Tensor& dense, int64_t grain, c10::function_ref<void(int64_t, int64_t)> run);

// For long-lived memory that nothing has touched yet. It spares the CPU kernels TLB misses.
at::Tensor prefer_huge_pages(const at::Tensor& dense);

// An int64 table on the CPU, to be filled and uploaded to `device`.
at::Tensor new_table(int64_t rows, int64_t columns, at::Device device);

bool same_layout(const at::Tensor& a, const at::Tensor& b);

// Whether a kernel can read `src` for `dst`.
bool fits(const at::Tensor& src, const at::Tensor& dst);

// Returns `src` itself if it fits, and otherwise a copy in the dtype of `dst`.
at::Tensor conform(const at::Tensor& src, const at::Tensor& dst);

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Whether writes are worth collecting into one call.
  virtual bool batches() const = 0;
  // No two writes overlap. Returns the number of launches.
  virtual int64_t run(c10::ArrayRef<Write> writes) = 0;
};

class CpuKernel final : public Kernel {
 public:
  explicit CpuKernel(Isa isa) : isa_(isa) {}
  bool batches() const override {
    return false;
  }
  int64_t run(c10::ArrayRef<Write> writes) override;

 private:
  Isa isa_;
};

// Packs writes into one table of addresses per source dtype, for kernels/accumulate.py.
class TableKernel final : public Kernel {
 public:
  using Launch = std::function<void(const at::Tensor& table, int64_t blocks, at::ScalarType)>;

  TableKernel(Launch launch, int64_t block_numel)
      : launch_(std::move(launch)), block_numel_(block_numel) {}
  bool batches() const override {
    return true;
  }
  int64_t run(c10::ArrayRef<Write> writes) override;

 private:
  void launch(const std::vector<const Write*>& rows, at::ScalarType source);

  Launch launch_;
  int64_t block_numel_;
};

// Hands each write over as tensors, for the PyTorch reference.
class ReferenceKernel final : public Kernel {
 public:
  using Apply = std::function<void(const Write&)>;

  explicit ReferenceKernel(Apply apply) : apply_(std::move(apply)) {}
  bool batches() const override {
    return false;
  }
  int64_t run(c10::ArrayRef<Write> writes) override;

 private:
  Apply apply_;
};

} // namespace gradbuf
