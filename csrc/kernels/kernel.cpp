#include "kernels/kernel.h"

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <sys/mman.h>

#include "torch_internals/tensors.h"

namespace gradbuf {
namespace {

// Below this, waking a second thread costs more than it saves.
constexpr int64_t kParallelNumel = 1 << 15;
constexpr int64_t kStreamingNumel = 1 << 18;

// The columns of a table, which kernels/accumulate.py reads in this order.
struct TableRow {
  int64_t first_block, dst, src, numel, op, divisor, copy;
};

Source source_in(const at::Tensor& src) {
  return src.defined() ? source_of(src.scalar_type()) : Source::kNone;
}

int64_t address_of(const at::Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<int64_t>(tensor.const_data_ptr()) : 0;
}

} // namespace

Source source_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return Source::kFloat;
    case at::kBFloat16:
      return Source::kBFloat16;
    case at::kHalf:
      return Source::kHalf;
    default:
      return Source::kNone;
  }
}

// TensorIterator's loop is compiled into torch. at::parallel_for is inline, and would need this
// extension to link the very OpenMP runtime that torch uses.
void run_on_torch_threads(
    const at::Tensor& dense, int64_t grain, c10::function_ref<void(int64_t, int64_t)> run) {
  const at::Tensor flat = dense.as_strided({dense.numel()}, {1});
  const auto* const first = static_cast<const char*>(flat.const_data_ptr());
  auto elements = at::TensorIteratorConfig()
                      .add_output(flat)
                      .check_all_same_dtype(false)
                      .resize_outputs(false)
                      .build();
  elements.for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t numel) {
        const int64_t begin = (data[0] - first) / flat.element_size();
        run(begin, begin + numel);
      },
      grain);
}

at::Tensor prefer_huge_pages(const at::Tensor& dense) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto address = reinterpret_cast<uintptr_t>(dense.const_data_ptr());
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + dense.nbytes()) / kHugePage * kHugePage;
  if (dense.is_cpu() && begin < end) {
    // Only advice, so a refusal changes nothing.
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  }
#endif
  return dense;
}

at::Tensor new_table(int64_t rows, int64_t columns, at::Device device) {
  // A fresh pinned tensor each time: the host allocator keeps it until the upload has run.
  return at::empty({rows, columns}, at::TensorOptions(at::kLong).pinned_memory(!device.is_cpu()));
}

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  const auto sizes = a.sizes();
  if (sizes != b.sizes()) {
    return false;
  }
  const auto a_strides = a.strides();
  const auto b_strides = b.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && a_strides[dim] != b_strides[dim]) {
      return a.numel() == 0;
    }
  }
  return true;
}

bool fits(const at::Tensor& src, const at::Tensor& dst) {
  const bool readable =
      is_wide(dst.scalar_type()) ? src.dtype() == dst.dtype() : source_in(src) != Source::kNone;
  return readable && is_plain_memory(src) && src.device() == dst.device() && same_layout(src, dst);
}

at::Tensor conform(const at::Tensor& src, const at::Tensor& dst) {
  if (fits(src, dst)) {
    return src;
  }
  at::Tensor copy = at::empty_like(dst);
  // Widening first makes the repeated indices of a sparse gradient add up in fp32.
  return src.layout() == at::kStrided ? copy.copy_(src) : copy.zero_().add_(src.to(dst.dtype()));
}

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

// A wide `.grad` that is a copy has no low bits to keep, so a merge overwrites.
void write_wide(const Write& write) {
  const auto& [dst, src, op, divisor, copy] = write;
  if (op == Op::kCast) {
    src.copy_(dst);
    return;
  }
  if (op == Op::kMultiply) {
    as_real(dst).mul_(divisor);
    return;
  }
  if (copy.defined()) {
    dst.copy_(copy);
  }
  if (op == Op::kOverwrite || op == Op::kMerge || op == Op::kMergeZeros) {
    src.defined() ? dst.copy_(src) : dst.zero_();
  } else if (src.defined()) {
    as_real(dst).add_(op == Op::kAddDivided ? as_real(src) / divisor : as_real(src));
  }
  if (divisor != 1 && op != Op::kAddDivided) {
    as_real(dst).div_(divisor);
  }
  if (op == Op::kMergeAddCast) {
    copy.copy_(dst);
  }
}

int64_t CpuKernel::run(c10::ArrayRef<Write> writes) {
  for (const Write& write : writes) {
    const int64_t numel = write.dst.numel();
    const Row row{
        write.dst.mutable_data_ptr<float>(),
        reinterpret_cast<void*>(address_of(write.src)),
        reinterpret_cast<void*>(address_of(write.copy)),
        source_in(write.src),
        write.op,
        static_cast<float>(write.divisor),
        numel >= kStreamingNumel};
    if (numel > kParallelNumel) {
      run_on_torch_threads(write.dst, kParallelNumel, [&](int64_t begin, int64_t end) {
        run_row(isa_, row, begin, end);
      });
    } else {
      run_row(isa_, row, 0, numel);
    }
  }
  return static_cast<int64_t>(writes.size());
}

int64_t TableKernel::run(c10::ArrayRef<Write> writes) {
  // Writes without a source join the launch of any dtype that has one.
  const auto sourced = std::find_if(
      writes.begin(), writes.end(), [](const Write& write) { return write.src.defined(); });
  const auto fallback = sourced == writes.end() ? at::kFloat : sourced->src.scalar_type();

  int64_t launches = 0;
  std::vector<const Write*> rows;
  for (const auto source : {at::kFloat, at::kBFloat16, at::kHalf}) {
    rows.clear();
    for (const Write& write : writes) {
      const auto dtype = write.src.defined() ? write.src.scalar_type() : fallback;
      if (dtype == source && write.dst.numel() > 0) {
        rows.push_back(&write);
      }
    }
    if (!rows.empty()) {
      launch(rows, source);
      ++launches;
    }
  }
  return launches;
}

void TableKernel::launch(const std::vector<const Write*>& rows, at::ScalarType source) {
  const at::Device device = rows.front()->dst.device();
  const at::Tensor table = new_table(rows.size(), sizeof(TableRow) / sizeof(int64_t), device);
  auto* row = static_cast<TableRow*>(table.mutable_data_ptr());
  int64_t blocks = 0;
  for (const Write* write : rows) {
    const int64_t numel = write->dst.numel();
    *row++ = {
        blocks,
        address_of(write->dst),
        address_of(write->src),
        numel,
        static_cast<int64_t>(write->op),
        write->divisor,
        address_of(write->copy)};
    blocks += (numel + block_numel_ - 1) / block_numel_;
  }
  // The upload also gives this thread a CUDA context, without which Triton would bind device 0.
  launch_(table.to(device, at::kLong, /*non_blocking=*/true), blocks, source);
}

int64_t ReferenceKernel::run(c10::ArrayRef<Write> writes) {
  for (const Write& write : writes) {
    apply_(write);
  }
  return static_cast<int64_t>(writes.size());
}

} // namespace gradbuf
