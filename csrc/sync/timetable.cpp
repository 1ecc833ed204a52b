#include "sync/timetable.h"

namespace gradbuf {
namespace {

constexpr size_t kMaxGraphs = 64;
constexpr int kHalfBits = 31;
constexpr int64_t kHalfMask = (int64_t{1} << kHalfBits) - 1;

} // namespace

void Timetable::follow_running_graph(std::function<void()> at_custom_function) {
  task_ = running_task();
  std::vector<Node*> accumulate_grads;
  for (const auto& member : roster_.members) {
    for (const Param& param : member->buffer.params) {
      accumulate_grads.push_back(param.hooks.node());
    }
  }
  // Never 0, which stands for no graph.
  graph_ =
      static_cast<int64_t>(running_graph_fingerprint(accumulate_grads) >> (64 - 2 * kHalfBits)) | 1;
  if (history_.size() >= kMaxGraphs && history_.count(graph_) == 0) {
    history_.clear();
  }
  history_.try_emplace(graph_);
  for (const BucketRef& ref : roster_.order) {
    first_proposed_ = std::min(first_proposed_, proposed_for(ref));
  }
  at_custom_function_ = std::make_shared<std::function<void()>>(std::move(at_custom_function));
  before_each_custom_function([weak = std::weak_ptr(at_custom_function_)] {
    if (const auto call = weak.lock()) {
      (*call)();
    }
  });
}

int32_t Timetable::proposed_for(const BucketRef& ref) const {
  if (graph_ == 0 || !ref.member->syncing()) {
    return kNever;
  }
  const Ticks& ticks = history_.at(graph_);
  const auto seen = ticks.find(&ref.bucket());
  return seen == ticks.end() ? kNever : seen->second;
}

// The fingerprint's halves come with their negatives, whose maximum shows their minimum.
std::vector<int32_t> Timetable::proposal() const {
  const auto high = static_cast<int32_t>(graph_ >> kHalfBits);
  const auto low = static_cast<int32_t>(graph_ & kHalfMask);
  std::vector<int32_t> values{high, -high, low, -low};
  for (const BucketRef& ref : roster_.order) {
    values.push_back(proposed_for(ref));
  }
  return values;
}

void Timetable::agree(const int32_t* maximum) {
  if (maximum[0] == -maximum[1] && maximum[2] == -maximum[3]) {
    const int32_t* tick = maximum + 4;
    for (const BucketRef& ref : roster_.order) {
      due_[&ref.bucket()] = *tick++;
    }
  }
}

void Timetable::passed(GraphPoint point, Bucket* touched) {
  const bool ticks = point != GraphPoint::kOutput && running_task() == task_;
  tick_ += ticks;
  if (touched) {
    last_gradient_[touched] = ticks ? tick_ : tick_ + 1;
  }
}

bool Timetable::may_launch(const Bucket& bucket) const {
  const auto due = due_.find(&bucket);
  return due != due_.end() && due->second <= tick_;
}

void Timetable::backward_ended() {
  Ticks& ticks = history_.at(graph_);
  for (const BucketRef& ref : roster_.order) {
    const Bucket& bucket = ref.bucket();
    if (!ref.member->syncing() || bucket.firm_waits > 0) {
      ticks.erase(&bucket);
    } else {
      // Not 0: before the first tick, ranks may be at different outputs.
      int32_t& tick = ticks[&bucket];
      tick = std::max({tick, last_gradient_[&bucket], 1});
    }
  }
}

} // namespace gradbuf
