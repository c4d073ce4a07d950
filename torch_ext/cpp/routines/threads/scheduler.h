// Deals a table's work out to whichever threads turn up. One thread is enough to finish it.
//
// Launches run in rounds, and a round waits for the work of the one before it, not for threads. Each part of a launch
// lies in a queue, and each queue has an owner, who so meets the same data in kernel after kernel. A thread whose own
// queues are empty takes from the others. The launches of one queue start in order.
#pragma once
#include "float_mode.h"
#include "memory.h"
#include "table.h"
#include "waiting.h"

namespace kiln {

constexpr int out_of_memory = 1, fault_bits = 8;
constexpr int64_t no_fault = INT64_MAX;

// A ticket names a launch and a stage. Tickets rise as a call goes on, so nothing is ever reset.
constexpr uint64_t ticket_of(int64_t launch, int64_t stage) { return (launch + 1) << stage_bits | stage; }
constexpr uint64_t last_ticket = UINT64_MAX;

struct alignas(128) Queue {
  static constexpr int task_bits = 11, max_tasks = (1 << task_bits) - 1;

  // The latest part that was opened. It has no tasks until its kernel divides it or returns.
  struct State {
    uint64_t word;

    static State of(uint64_t ticket, int claimed, int tasks) { return {(ticket << task_bits | claimed) << task_bits | tasks}; }
    uint64_t ticket() const { return word >> 2 * task_bits; }
    int claimed() const { return word >> task_bits & max_tasks; }
    int tasks() const { return word & max_tasks; }
  };

  State load() const { return {__atomic_load_n(&word, __ATOMIC_ACQUIRE)}; }
  void store(State state) { __atomic_store_n(&word, state.word, __ATOMIC_RELEASE); }
  bool replace(State seen, State wanted) {
    return __atomic_compare_exchange_n(&word, &seen.word, wanted.word, false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED);
  }

  uint64_t word = 0;
};

// What the threads of one call share.
struct Call {
  const Table* table;
  const int64_t* slots;
  Queue* queues;
  int queue_count, cores;
  const int& calls;  // Those that are under way in this process. They divide the cores.
  ThreadMemory* caller = ThreadMemory::own();
  uint64_t mode = float_mode();

  int64_t first_fault = no_fault;  // The launch's number, then the fault in the low bits.
  void* shared = nullptr;
  int64_t shared_by = -1;  // A launch.
  bool is_reserving = false;

  alignas(128) uint64_t round = ticket_of(0, 0);  // That of its first launch.
  int64_t done = 0;                               // Of the round, in credits.
  bool repeats = false;
};

class Member final : public Worker {
 public:
  // `values` has room for a launch's arguments.
  Member(Call& call, int64_t* values) : call(call), values(values), first(call.table->first()) {}

  void run_alone() {
    for (const Launch* launch = first; number < call.table->launches && !has_failed(); ++number, launch = launch->next()) {
      run_whole(*launch);
    }
  }

  void run(int thread, int threads) {
    const Range own = Team{thread, threads}.share(call.queue_count);
    for (uint64_t round; (round = current_round()) != last_ticket;) {
      if (thread * __atomic_load_n(&call.calls, __ATOMIC_RELAXED) >= call.cores) {
        nap();
        continue;
      }
      enter(round);
      for (int queue = own.begin; queue < own.end; ++queue) serve(queue);
      report_progress();
      // Looking at a queue slows its owner down. So it gets a moment, unless one was away in the last round.
      long next_look = covers_for_another ? 0 : patience;
      covers_for_another = false;
      for (long tries = 0; current_round() == round; ++tries) {
        if (tries >= next_look || tries >= spins) {
          next_look = 2 * tries + patience;
          for (int queue = own.end; queue < call.queue_count + own.end && current_round() == round; ++queue) {
            covers_for_another |= serve(queue % call.queue_count);
          }
          if (report_progress()) tries = 0, next_look = patience;
        }
        if (current_round() == round) pause(tries);
      }
    }
  }

  Range divide(Range all) override {
    items = all, tasks = greater(lesser(tasks, all.end - all.begin), 1);
    if (task == 0 && tasks > 1) {
      queue->store(Queue::State::of(ticket, 1, tasks));
      task_credits -= tasks - 1, is_divided = true;
    }
    return items_of_task();
  }

  Range claim() override {
    if (!is_divided) return {};
    end_task();
    for (Queue::State state; (state = queue->load()).ticket() == ticket && state.claimed() < tasks;) {
      if (take(state)) return items_of_task();
    }
    return {};
  }

  void* scratch(size_t bytes) override {
    if (!memory) memory = ThreadMemory::own();
    return checked(memory ? memory->scratch.at_least(bytes) : nullptr);
  }

  void* shared(size_t bytes) override {
    for (long tries = 0; __atomic_load_n(&call.shared_by, __ATOMIC_ACQUIRE) != number; pause(tries++)) {
      if (__atomic_test_and_set(&call.is_reserving, __ATOMIC_ACQUIRE)) continue;
      if (__atomic_load_n(&call.shared_by, __ATOMIC_RELAXED) != number) {
        call.shared = call.caller ? call.caller->shared.at_least(bytes) : nullptr;
        __atomic_store_n(&call.shared_by, number, __ATOMIC_RELEASE);
      }
      __atomic_clear(&call.is_reserving, __ATOMIC_RELEASE);
    }
    return checked(call.shared);
  }

  void repeat() override { repeats = true; }

  void fail(int fault) override {
    int64_t code = number << fault_bits | fault, seen = no_fault;
    while (code < seen &&
           !__atomic_compare_exchange_n(&call.first_fault, &seen, code, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }

 private:
  // A part is worth this many credits: one for each task but the first, which gets the rest.
  static constexpr int part_credits = Queue::max_tasks + 1;
  static constexpr long patience = 32;

  uint64_t current_round() const { return __atomic_load_n(&call.round, __ATOMIC_ACQUIRE); }
  int64_t failed_launch() const { return __atomic_load_n(&call.first_fault, __ATOMIC_RELAXED) >> fault_bits; }
  bool has_failed() const { return failed_launch() < call.table->launches; }
  void* checked(void* found) { return found ? found : (fail(out_of_memory), nullptr); }

  // Rounds that ended while this thread was away are skipped.
  void enter(uint64_t round) {
    for (; launches.begin < int64_t(round >> stage_bits) - 1; ++launches.begin) first = first->next();
    stage = round % max_stages, round_credits = 0, launches.end = launches.begin;
    const Launch* launch = first;
    do {
      round_credits += launch->parts(call.queue_count) * part_credits;
      launch = launch->next();
    } while (++launches.end < call.table->launches && !launch->starts_round);
  }

  // Runs all that can be claimed from a queue in this round. True if it opened a part.
  bool serve(int index) {
    bool has_opened = false;
    const int queues = call.queue_count;
    const Launch* launch = first;
    queue = call.queues + index, number = launches.begin;
    for (int start = 0; number < launches.end; ++number, launch = launch->next()) {
      // Launches with few parts start where the last one ended.
      const int parts = launch->parts(queues);
      const int rank = (index + queues - (launch->owner < 0 ? start : int(launch->owner) % queues)) % queues;
      start = launch->owner < 0 ? (start + parts) % queues : start;
      if (rank >= parts) continue;
      ticket = ticket_of(number, stage);
      for (Queue::State state; (state = queue->load()).ticket() <= ticket;) {
        if (state.ticket() < ticket) {
          if (queue->replace(state, Queue::State::of(ticket, 0, 0))) open(*launch, rank, parts), has_opened = true;
        } else if (state.tasks() == 0) {
          return has_opened;
        } else if (state.claimed() == state.tasks()) {
          break;
        } else if (take(state)) {
          tasks = state.tasks(), is_divided = true;
          run_part(*launch, rank, parts);
          end_task();
        }
      }
    }
    return has_opened;
  }

  bool take(Queue::State state) {
    if (!queue->replace(state, Queue::State::of(ticket, state.claimed() + 1, state.tasks()))) return false;
    task = state.claimed(), task_credits = 1;
    return true;
  }

  void open(const Launch& launch, int rank, int parts) {
    task = 0, task_credits = part_credits, is_divided = false;
    if (parts > 1) {
      tasks = lesser(greater(launch.work() / (parts * task_work), 1), Queue::max_tasks);
      run_part(launch, rank, parts);
    } else if (failed_launch() > number) {  // It may read what an earlier launch of its queue should have written.
      tasks = 1, work_of_part = launch.work();
      run_whole(launch);
    }
    if (!is_divided) queue->store(Queue::State::of(ticket, 1, 1));
    end_task();
  }

  void run_part(const Launch& launch, int rank, int parts) {
    work_of_part = launch.work() / parts;
    launch.kernel({rank, parts, stage, tasks > 1, this}, arguments_of(launch));
  }

  void run_whole(const Launch& launch) {
    const int64_t* arguments = arguments_of(launch);
    int own_stage = 0;
    do {
      repeats = false;
      launch.kernel({0, 1, own_stage++, false, this}, arguments);
    } while (repeats && !has_failed());
    repeats = false;
  }

  const int64_t* arguments_of(const Launch& launch) const {
    for (int64_t i = 0; i < launch.count; ++i) values[i] = launch.arguments()[i].value(call.slots);
    return values;
  }

  Range items_of_task() const {
    const Range some = Team{task, tasks}.share(items.end - items.begin);
    return {items.begin + some.begin, items.begin + some.end};
  }

  void end_task() {
    if (task_credits == 0) return;
    credits += task_credits, task_credits = 0;
    if (turn.is_over(work_of_part / tasks)) report_progress(), turn.pass();
  }

  // Whoever completes a round starts the next. False if there was nothing to report.
  bool report_progress() {
    if (credits == 0) return false;
    if (repeats) __atomic_store_n(&call.repeats, true, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&call.done, credits, __ATOMIC_ACQ_REL) == round_credits) {
      uint64_t next = launches.end < call.table->launches ? ticket_of(launches.end, 0) : last_ticket;
      if (call.repeats) next = ticket_of(launches.begin, stage + 1);
      call.done = 0, call.repeats = false;
      __atomic_store_n(&call.round, has_failed() ? last_ticket : next, __ATOMIC_RELEASE);
    }
    credits = 0, repeats = false;
    return true;
  }

  Call& call;
  int64_t* const values;
  ThreadMemory* memory = nullptr;
  Turn turn;
  bool covers_for_another = false;

  // Of the round.
  const Launch* first;
  Range launches = {};
  int stage = 0;
  int64_t round_credits = 0, credits = 0;  // The second are earned, and not yet reported.
  bool repeats = false;

  // Of the part.
  Queue* queue = nullptr;
  int64_t number = 0, work_of_part = 0;
  uint64_t ticket = 0;
  Range items = {};
  int task = 0, tasks = 1, task_credits = 0;
  bool is_divided = false;
};

// Returns once the call's work is done, by whomever.
inline void take_part(Call& call, int thread, int threads) {
  Member member(call, static_cast<int64_t*>(__builtin_alloca(call.table->max_arguments * sizeof(int64_t))));
  if (call.queue_count == 1) return member.run_alone();
  const uint64_t own_mode = float_mode();
  if (own_mode != call.mode) set_float_mode(call.mode);
  member.run(thread, threads);
  if (own_mode != call.mode) set_float_mode(own_mode);
}

}  // namespace kiln
