// A reducer's part in a round: its buckets leave and come back.
#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/util/hash.h>
#include <torch/csrc/distributed/c10d/comm.hpp>

#include <set>

#include "narrow_sum.h"
#include "reducer.h"

namespace gradbuf {
namespace {

Use use_in(const Section& section, size_t slot) {
  return static_cast<Use>(section.use[slot]);
}

std::shared_ptr<c10d::GradBucket> as_grad_bucket(
    const Bucket& bucket, size_t index, size_t count, const std::vector<Slot>& slots) {
  std::vector<size_t> offsets, lengths;
  std::vector<c10::IntArrayRef> sizes;
  std::vector<at::Tensor> params;
  for (const size_t i : bucket.slots) {
    const at::Tensor& view = slots[i].view();
    offsets.push_back(view.storage_offset() - bucket.flat.storage_offset());
    lengths.push_back(view.numel());
    sizes.push_back(slots[i].param().sizes());
    params.push_back(slots[i].param());
  }
  return std::make_shared<c10d::GradBucket>(
      index, count, bucket.flat.variable_data(), offsets, lengths, sizes, params, std::nullopt);
}

} // namespace

void Reducer::send(size_t index, Bucket::State when, Link& link) {
  Bucket& bucket = buckets_[index];
  RECORD_USER_SCOPE(bucket.label);
  queue_.follow_current_stream();
  for (const size_t i : bucket.slots) {
    if (slots_[i].takes_direct_writes() && slots_[i].written_since_open()) {
      slots_[i].take_direct_write();
    }
    if (forecasts_[i].wait() != Wait::kNo && when == Bucket::State::kLeftAtEnd) {
      bucket.held_by = i;
    }
    slots_[i].seal(divisor(), queue_);
  }
  queue_.flush();
  if (has_comm_hook) {
    link.wait_until_free();
    bucket.staged = host_->run_comm_hook(as_grad_bucket(bucket, index, buckets_.size(), slots_));
    link.started(bucket.staged);
  } else {
    start_sum(bucket, link);
  }
  bucket.state = when;
}

// A device library connects each of its algorithms at first use, and blocks until every rank is
// there. Inside backward, that could be a rank that is waiting for us in another collective.
void Reducer::rehearse(Link& link) {
  if (!link.waits_on_stream()) {
    return;
  }
  queue_.follow_current_stream();
  std::set<int64_t> sizes{0};
  for (const Bucket& bucket : buckets_) {
    if (sizes.insert(bucket.flat.numel()).second) {
      // Zeros sum to zeros, so a bucket that holds nothing else needs no copy.
      const auto [least, most] = at::aminmax(bucket.flat);
      Bucket zeros;
      zeros.flat = least.item<float>() == 0 && most.item<float>() == 0
          ? bucket.flat
          : at::zeros_like(bucket.flat);
      start_sum(zeros, link);
      finish_sum(zeros, link);
    }
  }
}

void Reducer::start_sum(Bucket& bucket, Link& link) {
  if (wire_ != at::kFloat && link.connected() && bucket.flat.numel() > 0) {
    link.wait_until_free();
    bucket.staged = std::make_shared<NarrowSum>(bucket.flat, wire_, sharded, link);
    link.started(bucket.staged);
  } else {
    bucket.transfer = sharded ? link.sum_shards(bucket.flat) : link.sum(bucket.flat);
  }
}

// On a GPU these waits keep the stream from reading or rewriting a bucket in flight.
void Reducer::finish_sum(Bucket& bucket, Link& link) {
  link.wait(std::exchange(bucket.transfer, Transfer()));
  if (!bucket.staged) {
    return;
  }
  const at::Tensor result = std::exchange(bucket.staged, nullptr)->wait();
  TORCH_CHECK(
      result.numel() == bucket.flat.numel(), "gradbuf: the comm hook returned ", result.numel(),
      " elements for a bucket of ", bucket.flat.numel(),
      ". Its future must hold one tensor like bucket.buffer().");
  if (result.const_data_ptr() != bucket.flat.const_data_ptr()) {
    bucket.flat.copy_(result.reshape({-1}));
  }
}

void Reducer::describe(const Section& section, int rank, Kind kind) {
  section.wanted = pass_ == Pass::kSync;
  section.retired = static_cast<int32_t>(life_.load());
  if (life_ != Life::kLive) {
    return;
  }
  section.left_out = kind == Kind::kJoined && joining == Joining::kNo;
  // Experts may get no gradient in a window. Their dense reducer compares the ranks' steps.
  if (!experts) {
    section.updates[rank] = updates_;
    section.zeroings[rank] = zeroings_;
  }
  size_t checksum = has_buffers ? host_->buffer_checksum() : 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    section.use[i] = static_cast<int32_t>(slots_[i].use());
    const at::Tensor& param = slots_[i].param();
    if (!param.is_contiguous()) {
      checksum = c10::hash_combine(checksum, c10::get_hash(i, param.strides()));
    }
  }
  section.checksum[rank] = static_cast<int32_t>((checksum ^ (checksum >> 32)) & 0x7fffffff);
  for (size_t i = 0; i < buckets_.size() && pass_ != Pass::kNone; ++i) {
    section.filled[i] = buckets_[i].filled_at;
  }
}

void Reducer::place_newly_trainable(const Section& section) {
  std::vector<size_t> fresh;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (!bucket_of_[i] && use_in(section, i) != Use::kNone) {
      fresh.push_back(i);
    }
  }
  if (fresh.empty()) {
    return;
  }
  queue_.follow_current_stream();
  queue_.flush();
  std::vector<size_t> unopened;
  for (const size_t i : fresh) {
    if (slots_[i].placed()) {
      queue_.retain_for_current_stream(slots_[i].view());
    } else {
      unopened.push_back(i);
    }
  }
  host_->place(fresh);
  for (const size_t i : unopened) {
    slots_[i].open(queue_, /*before_any_layer=*/true, shares_, differentiated_);
    slots_[i].absorb_grad(queue_);
  }
}

void Reducer::send_late(const Section& section, Link& link) {
  std::vector<Slot*> late;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (use_in(section, i) == Use::kLate) {
      late.push_back(&slots_[i]);
    }
  }
  queue_.follow_current_stream();
  late_.emplace(std::move(late), shares_.divisor, queue_, link);
}

void Reducer::receive(Link& link) {
  queue_.follow_current_stream();
  for (Bucket& bucket : buckets_) {
    finish_sum(bucket, link);
  }
  if (late_) {
    late_->add_to_slots(queue_, link);
    late_.reset();
  }
}

void Reducer::make_up_for_joined(int joined) {
  if (joining == Joining::kDivideByWorld) {
    carried_.add_to(slots_, static_cast<double>(joined) / shares_.ranks);
  } else if (joining == Joining::kDivideByActive) {
    for (const Bucket& bucket : buckets_) {
      bucket.flat.mul_(static_cast<double>(shares_.ranks) / (shares_.ranks - joined));
    }
  }
}

void Reducer::close_synced(const Section& section, SyncRecord round) {
  if (life_ != Life::kLive) {
    return abandon_pass();
  }
  carried_.clear();
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (use_in(section, i) == Use::kLate) {
      round.late.push_back(i);
    } else if (slots_[i].placed() && use_in(section, i) < Use::kUsed) {
      round.unused.push_back(i);
      if (has_comm_hook) {
        // A lossy hook, such as batched PowerSGD, spreads its error over the whole bucket.
        slots_[i].view().zero_();
      }
    }
  }
  publish([&](size_t i) { return use_in(section, i) >= Use::kUsed; });

  for (const Bucket& bucket : buckets_) {
    round.buckets.push_back(
        {bucket.position, bucket.state == Bucket::State::kLeftEarly, bucket.held_by});
  }
  round.syncs = record_.syncs + 1;
  round.launches = queue_.launches() - launches_at_open_;
  record_ = std::move(round);
}

} // namespace gradbuf
