// Note [One launch order]
// Where a rank's communicators share one queue, a bucket that is launched before a collective of
// the model's on one rank and after it on another is a deadlock. So there buckets are launched at
// points that all ranks pass alike: the AccumulateGrad nodes and custom Functions of the graph that
// opened the sync. *Ticks* count them. Nested graphs may differ by rank, and have no ticks.
//
// Each rank proposes, for each bucket, the tick by which it has had its gradients in earlier
// backwards of the same graph. If all ranks have that graph, the latest of their ticks launches the
// bucket, and a gradient that comes afterwards is late. Otherwise the end of backward does.
#pragma once

#include "sync/launch_policy.h"

namespace gradbuf {

class Timetable final : public LaunchPolicy {
 public:
  using Ticks = std::unordered_map<const Bucket*, int32_t>;
  // What one rank has seen in earlier backwards, by the graph's fingerprint.
  using History = std::unordered_map<int64_t, Ticks>;

  // For a rank without a backward.
  Timetable(const Roster& roster, History& history) : roster_(roster), history_(history) {}
  // Has `at_custom_function` called before each of the running graph's.
  void follow_running_graph(std::function<void()> at_custom_function);

  std::vector<int32_t> proposal() const override;
  void agree(const int32_t* maximum) override;
  bool cannot_put_off() const override {
    return tick_ >= first_proposed_;
  }
  void passed(GraphPoint point, Bucket* touched) override;
  bool may_launch(const Bucket& bucket) const override;
  void backward_ended() override;

 private:
  static constexpr int32_t kNever = std::numeric_limits<int32_t>::max();

  int32_t proposed_for(const BucketRef& ref) const;

  const Roster& roster_;
  History& history_;
  // The graph's hooks hold it weakly, since a retained graph keeps them for later syncs.
  std::shared_ptr<std::function<void()>> at_custom_function_;
  int task_ = kNoTask;
  int64_t graph_ = 0;
  int32_t tick_ = 0, first_proposed_ = kNever;
  Ticks due_, last_gradient_;
};

} // namespace gradbuf
