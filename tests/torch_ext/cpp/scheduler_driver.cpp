// Runs tables on as many real threads as it is told, whatever the cores. It exits with the line of a failed check.
#include <stdio.h>

#include <vector>

#include "helpers.h"
#include "lstm.cpp"

using namespace kiln;

#define REQUIRE(condition) ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

namespace {

constexpr int64_t items = 1000, much_work = 1 << 26, steps = 3, rows = 2, units = 80;
Helpers helpers;
const int calls = 1;

struct Data {
  float values[items], sums[64], single[3], gates[steps][rows][4 * units], states[steps + 1][rows][units];
} data;
float weight[4 * units][units], zeros[rows][units];

struct Entry {
  Kernel kernel;
  int64_t owner, starts_round, argument = 0;
};

int64_t run(std::vector<Entry> entries, int threads) {
  std::vector<int64_t> words = {int64_t(entries.size()), 1, 2};
  for (const Entry& x : entries) words.insert(words.end(), {int64_t(x.kernel), x.owner, x.starts_round, 2, 0, x.argument, 0, much_work});
  const int64_t slots[] = {0};
  return helpers.run({reinterpret_cast<Table*>(words.data()), slots, nullptr, threads, threads, calls}, threads);
}

void fill(const Team& team, const int64_t*) {
  for (const Range some : team.tasks(team.share(items))) {
    for (int64_t i = some.begin; i < some.end; ++i) data.values[i] += 1.f / (i + 3);
  }
}

void sum_parts(const Team& team, const int64_t*) {
  const Range some = team.share(items);
  for (int64_t i = some.begin; i < some.end; ++i) data.sums[team.rank] += data.values[items - 1 - i];
}

void add_single(const Team&, const int64_t* arguments) { data.single[arguments[0]] += data.values[arguments[0]]; }

void add_total(const Team&, const int64_t*) {
  for (const float sum : data.sums) data.single[0] = data.single[0] * 0.5f + sum + data.single[1];
}

void make_gates(const Team& team, const int64_t*) {
  float* gates = data.gates[0][0];
  for (const Range some : team.shares(sizeof data.gates / 4)) {
    for (int64_t i = some.begin; i < some.end; ++i) gates[i] = data.values[i % items] * data.single[0];
  }
}

void recur(const Team& team, const int64_t*) {
  const Matrices gates = {[](const int64_t*, int64_t step) -> const void* { return data.gates[step]; }, 4 * units, 1};
  const Matrices weights = {[](const int64_t*, int64_t) -> const void* { return weight; }, units, 1};
  const Matrices start = {[](const int64_t*, int64_t) -> const void* { return zeros; }, units, 1};
  const auto keep = [](const Team&, const int64_t*, const Tile& tile) {
    for (int64_t i = 0; i < tile.rows; ++i) {
      memcpy(&data.states[tile.batch][tile.row + i][tile.column], tile.data + i * tile.stride, 4 * tile.columns);
    }
  };
  kiln_lstm(team, {steps, rows, units, false, gates, weights, start, start}, {keep, nullptr});
}

void check_bits(int threads, int runs) {
  for (int i = 0; i < 4 * units * units; ++i) weight[i / units][i % units] = float(i % 17 - 8) / 50;
  static Data first;
  for (int number = 0; number < runs; ++number) {
    data = {};
    const int64_t fault = run({{fill, -1, 0}, {sum_parts, -1, 1}, {add_single, 0, 0, 1}, {add_single, 1, 0, 2}, {add_total, 0, 1},
                               {add_total, 0, 0}, {make_gates, -1, 1}, {recur, -1, 1}}, threads);
    if (number == 0) first = data;
    REQUIRE(fault == no_fault && memcmp(&first, &data, sizeof data) == 0);
  }
  for (int64_t i = 0; i < items; ++i) REQUIRE(data.values[i] == 1.f / (i + 3));
  REQUIRE(data.single[2] == data.values[2] && data.states[steps][rows - 1][units - 1] != 0);
}

int64_t finished;

// The thread that gets the first task stays in it until all the others are done, those of its own part too.
void pause_in_one_task(const Team& team, const int64_t*) {
  for (const Range some : team.shares(items)) {
    REQUIRE(length(some) <= items / 100);
    while (some.begin == 0 && __atomic_load_n(&finished, __ATOMIC_RELAXED) < items - length(some)) nap();
    __atomic_add_fetch(&finished, length(some), __ATOMIC_RELAXED);
  }
}

void fail(const Team& team, const int64_t*) {
  if (team.rank == team.size - 1) team.fail(5);
}

void never(const Team&, const int64_t*) { REQUIRE(false); }

}  // namespace

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  check_bits(threads, atoi(arguments[2]));
  if (threads > 1) REQUIRE(run({{pause_in_one_task, -1, 0}}, threads) == no_fault && finished == items);
  REQUIRE(run({{fill, -1, 0}, {fail, -1, 1}, {never, -1, 1}}, threads) == (1 << fault_bits | 5));
  REQUIRE(run({{fail, 0, 0}, {never, 0, 0}}, threads) == 5);
  _Exit(0);  // The helpers never end.
}
