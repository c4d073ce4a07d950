// Runs a table's parts one after another, and adds up the time that each queue's thread would take over them.
#include <algorithm>
#include <numeric>
#include <vector>

#include "scheduler.h"

using namespace kiln;

namespace {

struct Alone final : Worker {
  Range divide(Range items) override { return items; }
  Range claim() override { return {}; }
  void* scratch(size_t bytes) override { return ThreadMemory::own()->scratch.at_least(bytes); }
  void* shared(size_t bytes) override { return ThreadMemory::own()->shared.at_least(bytes); }
  void repeat() override { repeats = true; }
  void fail(int) override { abort(); }

  bool repeats = false;
};

}  // namespace

// Adds to the totals: the nanoseconds of all threads, those of each round's busiest, and the rounds.
KILN_EXPORT void time_parts(const Table* table, const int64_t* slots, int queues, int64_t* totals) {
  std::vector<int64_t> busy(queues), values(table->max_arguments);
  int start = 0;
  const auto end_round = [&] {
    totals[0] += std::accumulate(busy.begin(), busy.end(), int64_t{0});
    totals[1] += *std::max_element(busy.begin(), busy.end());
    ++totals[2], busy.assign(queues, 0), start = 0;
  };
  Alone worker;
  const Launch* launch = table->first();
  for (int64_t number = 0; number < table->launches; ++number, launch = launch->next()) {
    for (int64_t i = 0; i < launch->count; ++i) values[i] = launch->arguments()[i].value(slots);
    const int parts = launch->parts(queues);
    for (int stage = 0; stage == 0 || worker.repeats; ++stage) {
      if (launch->starts_round || stage > 0) end_round();
      worker.repeats = false;
      for (int rank = 0; rank < parts; ++rank) {
        const int64_t started = nanoseconds();
        launch->kernel({rank, parts, stage, false, &worker}, values.data());
        busy[(launch->owner < 0 ? start++ : launch->owner) % queues] += nanoseconds() - started;
      }
    }
  }
  end_round();
}
