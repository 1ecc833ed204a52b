#include "sync/member.h"

#include <c10/util/hash.h>

#include "containers.h"

namespace gradbuf {
namespace {

// "0 on ranks 0, 2; 1 on rank 1", or nothing if the values are equal.
std::string spread(const std::map<int, Standing>& by_rank, int32_t Standing::* field) {
  std::map<int32_t, std::vector<int>> ranks_by_value;
  for (const auto& [rank, standing] : by_rank) {
    ranks_by_value[standing.*field].push_back(rank);
  }
  if (ranks_by_value.size() <= 1) {
    return "";
  }
  std::vector<std::string> parts;
  for (const auto& [value, holders] : ranks_by_value) {
    parts.push_back(
        c10::str(value, holders.size() > 1 ? " on ranks " : " on rank ", c10::Join(", ", holders)));
  }
  return c10::Join("; ", parts);
}

int32_t folded(size_t hash) {
  return static_cast<int32_t>((hash ^ (hash >> 32)) & 0x7fffffff);
}

} // namespace

Standing Member::describe(const Section& section, SyncReason reason) const {
  section.wanted = syncing();
  section.life = static_cast<int32_t>(life.load());
  if (!live()) {
    return {};
  }
  section.left_out = reason == SyncReason::kJoined && options.joining == Joining::kNo;
  const bool in_backward = reason == SyncReason::kBackward || reason == SyncReason::kAccumulating;
  section.unasked = staging && in_backward && pass && !pass->asked;
  // Experts may get no gradient in a step. Their dense reducer compares the ranks' steps.
  Standing standing = experts ? Standing() : Standing{clock.steps, clock.zeroings};
  size_t checksum = options.has_buffers ? buffer.engine.buffer_checksum() : 0;
  size_t lineage = edited_since_early_sync();
  for (size_t i = 0; i < buffer.params.size(); ++i) {
    section.use[i] = buffer.slot(i).use();
    if (staging) {
      lineage = c10::hash_combine(lineage, buffer.slot(i).lineage());
    }
    if (const at::Tensor& param = buffer.slot(i).param(); !param.is_contiguous()) {
      checksum = c10::hash_combine(checksum, c10::get_hash(i, param.strides()));
    }
  }
  standing.checksum = folded(checksum);
  standing.lineage = folded(lineage);
  section.set(standing);
  for (size_t i = 0; i < buffer.buckets.size() && pass; ++i) {
    section.filled[i] = buffer.buckets[i].filled_at;
  }
  return standing;
}

std::string Member::disagreement(
    const Section& section, const std::map<int, Standing>& by_rank) const {
  if (section.life != 0) {
    return "";
  }
  const std::string dropped = " All ranks have dropped this step's gradients.";
  if (section.left_out) {
    return "gradbuf: a rank has joined while the others train a wrapper that is not in its Join. "
           "List every wrapper of the process group in one Join." +
        dropped;
  }
  if (const std::string zeroings = spread(by_rank, &Standing::zeroings); !zeroings.empty()) {
    return c10::str(
        "gradbuf: the ranks are in different steps. Calls of zero_grad_buffer(): ", zeroings,
        ". A rank that is ahead zeroed its gradients without a sync that the others made, and its "
        "weights may differ.",
        dropped);
  }
  if (const std::string steps = spread(by_rank, &Standing::steps); !steps.empty()) {
    return c10::str(
        "gradbuf: the ranks are in different steps, and their weights differ. Optimizer steps "
        "taken: ",
        steps,
        ". A rank skipped one, made one under no_sync(), or ran a backward that the others did "
        "not. For gradients on one rank alone, use torch.autograd.grad().",
        dropped);
  }
  if (!spread(by_rank, &Standing::checksum).empty()) {
    return "gradbuf: a module buffer's shape or dtype, or a parameter's memory format, has changed "
           "on some ranks only: " +
        buffer.engine.first_difference() + ". Name a buffer that may differ in ignored_params." +
        dropped;
  }
  if (!spread(by_rank, &Standing::lineage).empty()) {
    return "gradbuf: the ranks have not zeroed or scaled their gradients alike. With "
           "shard_grads=True on any wrapper of the group, each rank holds a part of every "
           "rank's microbatches, so all must do "
           "the same to .grad, after the same microbatch. To drop a bad microbatch, call "
           "abort_step(), and to weight one, scale its loss." +
        dropped;
  }
  return "";
}

void Member::keep_record(const Use* uses, SyncRecord of_sync) {
  if (!live()) {
    return;
  }
  if (staging && record.syncs > 0 &&
      !any_of(buffer.buckets, [](const Bucket& bucket) { return bucket.launched(); })) {
    // The last microbatch's record tells more.
    ++record.syncs;
    return;
  }
  for (size_t i = 0; i < buffer.params.size(); ++i) {
    if (uses[i] >= Use::kLate) {
      of_sync.late.push_back(i);
    } else if (uses[i] < Use::kUsed && buffer.slot(i).sum.allocated()) {
      of_sync.unused.push_back(i);
    }
  }
  for (const Bucket& bucket : buffer.buckets) {
    of_sync.buckets.push_back(
        {bucket.position, bucket.state == Bucket::State::kLaunchedEarly, bucket.held_by});
  }
  of_sync.syncs = record.syncs + 1;
  of_sync.launches = launches();
  record = std::move(of_sync);
}

} // namespace gradbuf
