#include "comm/staged_reduction.h"

#include <ATen/ATen.h>

#include "torch_internals/streams.h"

namespace gradbuf {
namespace {

// Keeps each row of a round 256-byte aligned.
constexpr int64_t kColumnAlignment = 128;

// In fp32, in the order of the ranks.
at::Tensor sum_of_rows(const at::Tensor& rows) {
  if (!rows.is_cpu()) {
    return rows.sum(0, /*keepdim=*/false, at::kFloat);
  }
  // The CPU's sum() would first make an fp32 copy of them all.
  at::Tensor sum = rows[0].to(at::kFloat);
  for (int64_t row = 1; row < rows.size(0); ++row) {
    sum.add_(rows[row]);
  }
  return sum;
}

} // namespace

StagedReduction::StagedReduction(
    StagedBucket bucket,
    StagingRules rules,
    std::weak_ptr<StagedReduction> previous,
    Communicator& comm)
    : bucket_(std::move(bucket)),
      rules_(rules),
      previous_(std::move(previous)),
      comm_(comm),
      stream_(comm.side_stream(bucket_.shard.device())),
      width_(bucket_.uneven.empty() ? bucket_.shard.numel() : bucket_.uneven.back() / comm.world()),
      round_width_(
          std::max<int64_t>(rules.round_numel / comm.world() / kColumnAlignment, 1) *
          kColumnAlignment) {
  const at::ScalarType own = bucket_.dtype;
  if (comm_.knows_nodes()) {
    hops_ = {{Hop::Kind::kSum, Among::kNode, own}, {Hop::Kind::kSum, Among::kPeers, rules.wire}};
  } else if (comm_.world() > 1) {
    hops_ = {{Hop::Kind::kSum, Among::kAll, own == at::kFloat ? rules.wire : own}};
  }
  if (!bucket_.uneven.empty()) {
    hops_.push_back({Hop::Kind::kToOwners, Among::kAll, at::kFloat});
  }
  if (stream_) {
    // For the gradients, and for the zeroing of the shard.
    make_wait(*stream_, current_stream(bucket_.shard.device()));
    for (const StagedBucket::Part& part : bucket_.parts) {
      if (part.gradient.defined()) {
        record_stream(part.gradient.storage().data_ptr(), *stream_);
      }
    }
  }
  advance();
  advance_without_blocking();
}

// An error is left for wait(), whose caller marks the group as broken.
void StagedReduction::advance_without_blocking() {
  while (!over_ && (comm_.waits_on_stream() || !in_flight_ || comm_.succeeded(*in_flight_))) {
    advance();
  }
}

// It also waits for the previous one, so that at most two rounds have memory at a time.
bool StagedReduction::launched_all() {
  advance_without_blocking();
  const auto previous = previous_.lock();
  return (over_ || (bucket_.parts.empty() && hop_ + 1 == hops_.size())) &&
      (!previous || previous->free_scratch(/*may_wait=*/false));
}

bool StagedReduction::free_scratch(bool may_wait) {
  advance_without_blocking();
  while (may_wait && !over_) {
    advance();
  }
  return over_;
}

at::Tensor StagedReduction::wait() {
  if (const auto previous = previous_.lock()) {
    previous->free_scratch(/*may_wait=*/true);
  }
  free_scratch(/*may_wait=*/true);
  if (stream_) {
    // Keeps the reader from seeing the shard before its sum.
    make_wait(current_stream(bucket_.shard.device()), *stream_);
  }
  return bucket_.shard;
}

void StagedReduction::advance() {
  const c10::OptionalStreamGuard guard(stream_);
  const c10::InferenceMode writable_later(false);
  if (in_flight_) {
    finish(hops_[hop_]);
    in_flight_.reset();
    ++hop_;
  }
  while (column_ < width_) {
    if (!values_.defined()) {
      values_ = pack();
      hop_ = 0;
      divided_ = false;
    }
    if (hop_ < hops_.size()) {
      return start(hops_[hop_]);
    }
    add_to_shard();
    values_.reset();
    column_ += columns();
  }
  bucket_.parts.clear();
  over_ = true;
  if (stream_) {
    end_.emplace(stream_->device_type()).record(*stream_);
  }
}

std::pair<int64_t, int64_t> StagedReduction::summed_by(int rank) const {
  return {rank * width_ + column_, rank * width_ + column_ + columns()};
}

std::pair<int64_t, int64_t> StagedReduction::owned_of(int rank) const {
  const auto [begin, end] = summed_by(rank);
  const int64_t first = bucket_.uneven[comm_.rank()], last = bucket_.uneven[comm_.rank() + 1];
  return {std::clamp(begin, first, last), std::clamp(end, first, last)};
}

// The padding between the parts is left as it is: no slot ever shows its sum.
at::Tensor StagedReduction::pack() {
  const at::Tensor packed =
      at::empty({comm_.world() * columns()}, bucket_.shard.options().dtype(bucket_.dtype));
  Tensors targets, sources, unused;
  for (int row = 0; row < comm_.world(); ++row) {
    // A hop within the node must leave each rank with the rows of its peers.
    const auto [begin, end] = summed_by(comm_.knows_nodes() ? comm_.rank_by_index(row) : row);
    auto part = std::partition_point(
        bucket_.parts.begin(), bucket_.parts.end(),
        [begin = begin](const auto& one) { return one.offset + one.numel <= begin; });
    for (; part != bucket_.parts.end() && part->offset < end; ++part) {
      const int64_t from = std::max(begin, part->offset);
      const int64_t count = std::min(end, part->offset + part->numel) - from;
      const at::Tensor target = packed.narrow(0, row * columns() + from - begin, count);
      if (part->gradient.defined()) {
        targets.push_back(target);
        sources.push_back(part->gradient.narrow(0, from - part->offset, count));
      } else {
        unused.push_back(target);
      }
    }
  }
  if (!targets.empty()) {
    at::_foreach_copy_(targets, sources);
  }
  if (!unused.empty()) {
    at::_foreach_zero_(unused);
  }
  if (column_ + columns() == width_) {
    bucket_.parts.clear();
  }
  return packed;
}

void StagedReduction::start(const Hop& hop) {
  if (hop.kind == Hop::Kind::kToOwners) {
    const auto [begin, end] = summed_by(comm_.rank());
    Splits splits{overlaps(bucket_.uneven, begin, end), {}};
    for (int rank = 0; rank < comm_.world(); ++rank) {
      const auto [first, last] = owned_of(rank);
      splits.received.push_back(last - first);
    }
    in_flight_ = comm_.swap_parts(values_, std::move(splits));
  } else if (hop.dtype == at::kFloat) {
    in_flight_ = comm_.sum_shards(values_, hop.among);
  } else {
    if (values_.scalar_type() != hop.dtype) {
      // First, since fp16 may hold a mean but not a sum.
      values_ = values_.div_(rules_.divisor).to(hop.dtype);
      divided_ = true;
    }
    in_flight_ = comm_.swap_shards(values_, hop.among);
  }
}

void StagedReduction::finish(const Hop& hop) {
  const at::Tensor received = comm_.wait(*in_flight_);
  if (hop.kind == Hop::Kind::kToOwners) {
    values_ = received;
  } else if (hop.dtype == at::kFloat) {
    values_ = comm_.shard_of(values_, hop.among);
  } else {
    values_ = sum_of_rows(received.view({-1, comm_.shard_of(received, hop.among).numel()}));
  }
}

void StagedReduction::add_to_shard() {
  at::Tensor mean = values_.to(at::kFloat);
  if (!divided_ && rules_.divisor != 1) {
    mean.div_(rules_.divisor);
  }
  if (bucket_.uneven.empty()) {
    bucket_.shard.narrow(0, column_, columns()).add_(mean);
    return;
  }
  int64_t used = 0;
  for (int rank = 0; rank < comm_.world(); ++rank) {
    if (const auto [first, last] = owned_of(rank); first < last) {
      bucket_.shard.narrow(0, first - bucket_.uneven[comm_.rank()], last - first)
          .add_(mean.narrow(0, used, last - first));
      used += last - first;
    }
  }
}

} // namespace gradbuf
