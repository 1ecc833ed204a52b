// Everything on the simulated device runs at once, in host memory. The tracker keeps the order that
// a GPU would have promised, and reports the accesses that this order does not protect.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "clock.h"

namespace sim {

struct Span {
  char *begin = nullptr, *end = nullptr;

  size_t size() const {
    return end - begin;
  }
  bool overlaps(Span other) const {
    return begin < other.end && other.begin < end;
  }
  bool contains(Span other) const {
    return begin <= other.begin && other.end <= end;
  }
};

enum class Touch { kRead, kWrite };

int& current_stream();

class Tracker {
 public:
  using Listener = std::function<void(const std::string& kind, const std::string& text)>;

  static Tracker& get();
  void listen(Listener listener);
  // Returns the setting before.
  bool report_waits(bool enabled);

  // Work on the current stream: a launch, and then what it touches.
  void launch(std::string name);
  void touch(Span span, Touch how);
  // Kernels, copies and collectives; and the times that the host has waited. Both only ever rise.
  std::atomic<int64_t> launches{0}, waits{0};

  Clock record(int stream);
  void make_wait(int stream, const Clock& event);
  Clock all_streams();
  void host_waits(const Clock& event, const std::string& why);
  // False until the host has waited, as if the device were as far behind as it may be. Otherwise
  // one poll would order everything. A host that does nothing but poll is waiting.
  bool query(const Clock& event);

  void add_block(c10::Storage memory, bool pinned);
  void free_block(void* address);
  void record_stream(void* address, int stream);
  bool is_pinned(const void* address);
  // The memory of the block that holds this address, which keeps it valid but not allocated.
  c10::Storage memory_at(const void* address);
  int64_t allocated_bytes();

  // Asynchronous copies from and to pinned memory, after the bytes have moved.
  void start_upload(Span pinned);
  void start_download(Span pinned);
  // Call before a copy that uses this pinned memory, which comes after those in flight.
  void reuse_pinned(Span pinned, Touch how);
  // Looks at the uploads that are still in flight.
  void check_uploads();

 private:
  class Lock;
  struct Access {
    Span span;
    Touch how;
    Moment moment;
    std::string operation;

    std::string describe() const;
  };
  struct Block {
    c10::Storage memory;
    Span span;
    int owner;
    bool pinned;
    std::set<int> recorded;
    std::vector<Access> history;
  };
  // The host writes through raw pointers, so its writes are found by comparing with a snapshot.
  struct Copy {
    Span pinned;
    std::string snapshot;
    bool upload;
    Moment moment;

    bool rewritten() const;
  };

  Clock& clock_of(int stream);
  Block* block_at(const void* address);
  template <typename Over>
  void end_copies(Over over);
  template <typename... Parts>
  void report(const char* kind, const Parts&... parts);

  std::recursive_mutex mutex_;
  int depth_ = 0;
  Listener listener_;
  std::vector<std::pair<std::string, std::string>> unsent_;
  bool report_waits_ = false;

  Clock host_, streams_[kStreams];
  int polls_in_a_row_ = 0;
  std::map<const void*, Block> blocks_;
  int64_t allocated_bytes_ = 0;
  // By owner: accesses to freed blocks that the owner had not waited for.
  std::vector<Access> freed_[kStreams];
  std::vector<Copy> copies_;
};

} // namespace sim
