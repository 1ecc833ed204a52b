#include "tracker.h"

#include <cstring>
#include <utility>

namespace sim {
namespace {

constexpr int kPollsOfAWait = 20;

thread_local std::string running_operation;

} // namespace

int& current_stream() {
  static thread_local int stream = 0;
  return stream;
}

// The listener takes the GIL, so it is called only once the mutex has been released.
class Tracker::Lock {
 public:
  explicit Lock(Tracker& tracker) : tracker_(tracker) {
    tracker_.mutex_.lock();
    ++tracker_.depth_;
  }
  ~Lock() {
    decltype(unsent_) reports;
    Listener listener;
    if (--tracker_.depth_ == 0 && !tracker_.unsent_.empty()) {
      reports.swap(tracker_.unsent_);
      listener = tracker_.listener_;
    }
    tracker_.mutex_.unlock();
    for (size_t i = 0; listener && i < reports.size(); ++i) {
      listener(reports[i].first, reports[i].second);
    }
  }

 private:
  Tracker& tracker_;
};

Tracker& Tracker::get() {
  // Tensors outlive static destructors.
  static Tracker* const tracker = new Tracker;
  return *tracker;
}

void Tracker::listen(Listener listener) {
  const Lock lock(*this);
  listener_ = std::move(listener);
}

bool Tracker::report_waits(bool enabled) {
  const Lock lock(*this);
  return std::exchange(report_waits_, enabled);
}

template <typename... Parts>
void Tracker::report(const char* kind, const Parts&... parts) {
  unsent_.emplace_back(kind, c10::str(parts...));
}

std::string Tracker::Access::describe() const {
  return c10::str(
      how == Touch::kWrite ? "a write of " : "a read of ", span.size(), " bytes by ", operation,
      " on stream ", moment.stream);
}

// Whatever is enqueued now comes after all that the host has waited for.
Clock& Tracker::clock_of(int stream) {
  streams_[stream].join(host_);
  return streams_[stream];
}

Tracker::Block* Tracker::block_at(const void* address) {
  auto found = blocks_.upper_bound(address);
  if (found == blocks_.begin()) {
    return nullptr;
  }
  Block& block = (--found)->second;
  return address < block.span.end ? &block : nullptr;
}

void Tracker::launch(std::string name) {
  const Lock lock(*this);
  clock_of(current_stream()).advance(current_stream());
  running_operation = std::move(name);
  ++launches;
  polls_in_a_row_ = 0;
}

void Tracker::touch(Span span, Touch how) {
  if (span.size() == 0) {
    return;
  }
  const Lock lock(*this);
  const Clock& now = streams_[current_stream()];
  Access access{span, how, now.last(current_stream()), running_operation};
  Block* const block = block_at(span.begin);
  if (!block || !block->span.contains(span)) {
    return report("wild", access.describe(), " is outside every allocation");
  }
  for (const Access& old : block->history) {
    const bool conflict = how == Touch::kWrite || old.how == Touch::kWrite;
    if (conflict && old.span.overlaps(span) && !now.covers(old.moment)) {
      report("race", access.describe(), " is not ordered after ", old.describe());
    }
  }
  std::erase_if(block->history, [&](const Access& old) {
    const bool superseded =
        how == Touch::kWrite || (old.how == Touch::kRead && now.covers(old.moment));
    return host_.covers(old.moment) || (superseded && span.contains(old.span));
  });
  block->history.push_back(std::move(access));
}

Clock Tracker::record(int stream) {
  const Lock lock(*this);
  return clock_of(stream);
}

void Tracker::make_wait(int stream, const Clock& event) {
  const Lock lock(*this);
  streams_[stream].join(event);
}

Clock Tracker::all_streams() {
  const Lock lock(*this);
  Clock all;
  for (const Clock& stream : streams_) {
    all.join(stream);
  }
  return all;
}

void Tracker::host_waits(const Clock& event, const std::string& why) {
  const Lock lock(*this);
  ++waits;
  if (report_waits_) {
    report("wait", "the host waits for the device in ", why);
  }
  host_.join(event);
  end_copies([this](const Copy& copy) { return host_.covers(copy.moment); });
}

bool Tracker::query(const Clock& event) {
  const Lock lock(*this);
  if (!host_.covers(event) && ++polls_in_a_row_ > kPollsOfAWait) {
    host_waits(event, "a polling loop");
  }
  return host_.covers(event);
}

void Tracker::add_block(c10::Storage memory, bool pinned) {
  const Lock lock(*this);
  char* const begin = static_cast<char*>(memory.mutable_data());
  const Span span{begin, begin + memory.nbytes()};
  const int owner = current_stream();
  Block& block = blocks_[begin] = {std::move(memory), span, owner, pinned};
  if (pinned) {
    return;
  }
  // A caching allocator splits and merges, so this may be any block that its stream has freed.
  const Clock& now = clock_of(owner);
  for (const Access& old : std::exchange(freed_[owner], {})) {
    if (!now.covers(old.moment)) {
      report("reuse", "stream ", owner, " may reuse freed memory during ", old.describe());
    }
  }
  block.history.push_back({span, Touch::kWrite, now.last(owner), "the block's previous user"});
  allocated_bytes_ += static_cast<int64_t>(span.size());
}

void Tracker::free_block(void* address) {
  c10::Storage dropped_after_the_lock;
  const Lock lock(*this);
  auto entry = blocks_.extract(address);
  Block& block = entry.mapped();
  dropped_after_the_lock = block.memory;
  if (block.pinned) {
    // The host allocator keeps a block until its copies are over.
    return end_copies([&](const Copy& copy) { return block.span.contains(copy.pinned); });
  }
  allocated_bytes_ -= static_cast<int64_t>(block.span.size());
  Clock safe = clock_of(block.owner);
  for (const int stream : block.recorded) {
    safe.join(streams_[stream]);
  }
  for (Access& access : block.history) {
    if (!safe.covers(access.moment)) {
      freed_[block.owner].push_back(std::move(access));
    }
  }
}

void Tracker::record_stream(void* address, int stream) {
  const Lock lock(*this);
  block_at(address)->recorded.insert(stream);
}

bool Tracker::is_pinned(const void* address) {
  const Lock lock(*this);
  const Block* const block = block_at(address);
  return block && block->pinned;
}

c10::Storage Tracker::memory_at(const void* address) {
  const Lock lock(*this);
  const Block* const block = block_at(address);
  return block ? block->memory : c10::Storage();
}

int64_t Tracker::allocated_bytes() {
  const Lock lock(*this);
  return allocated_bytes_;
}

bool Tracker::Copy::rewritten() const {
  return upload && std::memcmp(pinned.begin, snapshot.data(), snapshot.size()) != 0;
}

template <typename Over>
void Tracker::end_copies(Over over) {
  std::erase_if(copies_, [&](const Copy& copy) {
    if (!over(copy)) {
      return false;
    }
    if (!copy.upload) {
      std::memcpy(copy.pinned.begin, copy.snapshot.data(), copy.snapshot.size());
    } else if (copy.rewritten()) {
      report(
          "pinned", copy.snapshot.size(), " bytes were rewritten before their upload on stream ",
          copy.moment.stream, " was over");
    }
    return true;
  });
}

void Tracker::start_upload(Span pinned) {
  const Lock lock(*this);
  const Moment now = streams_[current_stream()].last(current_stream());
  copies_.push_back({pinned, std::string(pinned.begin, pinned.end), /*upload=*/true, now});
}

void Tracker::start_download(Span pinned) {
  const Lock lock(*this);
  start_upload(pinned);
  copies_.back().upload = false;
  // A host that reads without waiting finds NaN, or -1.
  std::memset(pinned.begin, 0xff, pinned.size());
}

void Tracker::reuse_pinned(Span pinned, Touch how) {
  const Lock lock(*this);
  end_copies([&](const Copy& copy) {
    return copy.pinned.overlaps(pinned) && !(copy.upload && how == Touch::kRead);
  });
}

void Tracker::check_uploads() {
  const Lock lock(*this);
  end_copies([](const Copy& copy) { return copy.rewritten(); });
}

} // namespace sim
