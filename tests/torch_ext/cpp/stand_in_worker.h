// Stands in for the scheduler. Two workers enter each part, one after the other, and take its tasks in turn.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "team.h"

class StandIn final : public kiln::Worker {
 public:
  template <class Kernel>
  static void run(int parts, size_t most_bytes, Kernel kernel) {
    for (int rank = 0; rank < parts; ++rank) {
      for (int first = 0, tasks = 1; first < 2 && first < tasks; ++first) {
        StandIn worker(first, rank % 2 ? 5 : 2000, most_bytes);
        kernel(kiln::Team{rank, parts, 0, parts > 1, &worker});
        tasks = worker.tasks;
        free(worker.memory);
      }
    }
  }

  kiln::Range divide(kiln::Range all) override {
    items = all, tasks = all.end - all.begin < most_tasks ? all.end - all.begin : most_tasks;
    return current();
  }
  kiln::Range claim() override { return task += 2, current(); }

  // Exactly as much as is asked for, and full of NaN, so that any use of stale scratch shows.
  void* scratch(size_t bytes) override {
    free(memory);
    memory = nullptr;
    return bytes > most_bytes || posix_memalign(&memory, 64, bytes) ? nullptr : memset(memory, 0xff, bytes);
  }

  void* shared(size_t) override { abort(); }
  void repeat() override { abort(); }
  void fail(int) override { abort(); }

 private:
  StandIn(int task, int most_tasks, size_t most_bytes) : task(task), most_tasks(most_tasks), most_bytes(most_bytes) {}

  kiln::Range current() const {
    const int64_t count = items.end - items.begin;
    if (task >= tasks) return {};
    return {items.begin + count * task / tasks, items.begin + count * (task + 1) / tasks};
  }

  int64_t task, most_tasks, tasks = 1;
  size_t most_bytes;
  kiln::Range items = {};
  void* memory = nullptr;
};
