// The threads that run one native call, as each kernel sees them.
//
// A kernel is cut into parts, one for each thread that its work can feed, and may cut each part into tasks. These cuts
// decide the order of its sums. Which thread runs a part or a task is decided as they go, and changes no result.
#pragma once
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32)
#define KILN_EXPORT extern "C" __attribute__((dllexport))
#else
#define KILN_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace kiln {

struct Range {
  int64_t begin, end;
};

constexpr int stage_bits = 22;
constexpr int64_t max_stages = 1 << stage_bits;

// One thread. routines/threads/scheduler.h implements it.
class Worker {
 public:
  virtual Range divide(Range items) = 0;  // Cuts the part into tasks, and returns the one that this thread came for.
  virtual Range claim() = 0;              // Ends a task, and returns another of the same part. Empty if none is left.
  virtual void* scratch(size_t bytes) = 0;
  virtual void* shared(size_t bytes) = 0;
  virtual void repeat() = 0;
  virtual void fail(int fault) = 0;
};

// The runs of items that this thread gets, in rising order. After the last, a kernel may touch only its scratch.
class Tasks {
 public:
  Tasks(Worker* worker, Range items) : worker(worker), claimed(worker ? worker->divide(items) : items) {}

  Tasks begin() const { return *this; }
  decltype(nullptr) end() const { return nullptr; }
  bool operator!=(decltype(nullptr)) const { return claimed.begin < claimed.end; }
  Range operator*() const { return claimed; }
  void operator++() { claimed = worker ? worker->claim() : Range{}; }

  // For nested loops, which ask about their items in rising order. Some numbers may have none.
  bool includes(int64_t item) {
    while (item >= claimed.end && *this != nullptr) ++*this;
    return item >= claimed.begin && item < claimed.end;
  }

 private:
  Worker* worker;
  Range claimed;
};

// Parts may run at the same time or one after another, so none can wait for another.
struct Team {
  int rank, size;  // This part, and how many there are.
  int stage;
  bool is_divisible;  // Several threads may enter this part, each for tasks of its own.
  Worker* worker;

  // This thread's own memory, 64-byte aligned, valid until the kernel returns or asks again.
  // Null when there is none to be had; the fault is then already reported.
  void* scratch(size_t bytes) const { return worker->scratch(bytes); }

  // The call raises in Python once this kernel has ended.
  void fail(int fault) const { worker->fail(fault); }

  // This part's share of `count` equal items.
  Range share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }

  // At most once in a kernel, which does nothing before that others could see. Without it, the part is one task.
  Tasks tasks(Range items) const { return {is_divisible ? worker : nullptr, items}; }
  Tasks shares(int64_t count) const { return tasks(share(count)); }
  Team within_task() const { return {rank, size, stage, false, worker}; }

  // The next two are for the routines that runtime/table.py lists as staged.
  // Once all parts have ended, the kernel runs again with the next stage.
  void repeat() const { worker->repeat(); }
  // Like `scratch`, but the same memory for all parts and stages, which must ask for the same size.
  void* shared(size_t bytes) const { return worker->shared(bytes); }
};

using Kernel = void (*)(const Team&, const int64_t* arguments);

}  // namespace kiln
