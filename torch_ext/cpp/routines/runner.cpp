// Runs a table of kernel launches in one parallel region. runtime/table.py writes the table.
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>

#include "barrier.h"
#include "builtin.h"

namespace kiln {
namespace {

constexpr int out_of_memory = 1, fault_bits = 8;
constexpr int64_t whole_team = -1, no_fault = INT64_MAX;

struct Argument {
  int64_t slot, offset;
  // Slot 0 holds zero. With no slot, the offset holds a number that the kernel takes by address.
  int64_t value(const int64_t* slots) const { return slot < 0 ? int64_t(&offset) : slots[slot] + offset; }
};

struct Launch {
  Kernel kernel;
  int64_t owner;  // The whole team, or the thread that runs it alone.
  int64_t barrier_before;
  int64_t count;
  const Argument* arguments() const { return reinterpret_cast<const Argument*>(this + 1); }
  const Launch* next() const { return reinterpret_cast<const Launch*>(arguments() + count); }
};

struct Table {
  int64_t launches, is_parallel, max_arguments;
  const Launch* first() const { return reinterpret_cast<const Launch*>(this + 1); }
};

// What the threads of one call share.
struct Call {
  Barrier barrier;
  alignas(64) int64_t first_fault = no_fault;  // The launch's number, then the fault in the low bits.
  void** posts = nullptr;
};

struct Worker {
  Call& call;
  int64_t launch;
  int64_t failed_launch() const { return __atomic_load_n(&call.first_fault, __ATOMIC_RELAXED) >> fault_bits; }
};

void report(const Team& team, int fault) {
  const Worker& worker = *static_cast<Worker*>(team.state);
  int64_t code = worker.launch << fault_bits | fault, seen = no_fault;
  while (code < seen &&
         !__atomic_compare_exchange_n(&worker.call.first_fault, &seen, code, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

const char* const wait_policy = getenv("OMP_WAIT_POLICY");
const bool may_spin = !wait_policy || strcasecmp(wait_policy, "passive") != 0;

void wait(const Team& team) {
  if (may_spin) return static_cast<Worker*>(team.state)->call.barrier.wait(team.size);
#pragma omp barrier
}

// Scratch memory stays with its thread, so that it is neither allocated nor faulted in on each call.
struct alignas(64) Scratch {
  size_t bytes;
};
pthread_key_t scratch_key;
__attribute__((constructor)) void create_scratch_key() { pthread_key_create(&scratch_key, free); }

void* reserve(const Team& team, size_t bytes) {
  auto* scratch = static_cast<Scratch*>(pthread_getspecific(scratch_key));
  if (scratch && scratch->bytes >= bytes) return scratch + 1;
  free(scratch);
  bytes = (bytes + 63) & ~size_t(63);
  scratch = static_cast<Scratch*>(aligned_alloc(alignof(Scratch), sizeof(Scratch) + bytes));
  pthread_setspecific(scratch_key, scratch);
  if (!scratch) return report(team, out_of_memory), nullptr;
  scratch->bytes = bytes;
  return scratch + 1;
}

void work(const Table& table, const int64_t* slots, int rank, int size, Call& call) {
  Worker worker{call, 0};
  const Team everyone{rank, size, &worker, wait, reserve, report, call.posts}, alone{0, 1, &worker, wait, reserve, report};
  auto* values = static_cast<int64_t*>(__builtin_alloca(table.max_arguments * sizeof(int64_t)));
  for (const Launch* launch = table.first(); worker.launch < table.launches; ++worker.launch, launch = launch->next()) {
    if (launch->barrier_before) {
      everyone.barrier();
      // Every thread now sees the same faults from earlier launches, so all stop here or none does.
      if (worker.failed_launch() < worker.launch) return;
    }
    const bool is_shared = launch->owner == whole_team;
    if (!is_shared && (launch->owner % size != rank || worker.failed_launch() < worker.launch)) continue;
    const Argument* arguments = launch->arguments();
    for (int64_t i = 0; i < launch->count; ++i) values[i] = arguments[i].value(slots);
    launch->kernel(is_shared ? everyone : alone, values);
  }
}

}  // namespace

// Returns 0, or the first fault.
KILN_EXPORT int64_t kiln_run(const Table* table, const int64_t* slots, int threads) {
  Call call;
  if (table->is_parallel && threads > 1) {
    call.posts = static_cast<void**>(__builtin_alloca(threads * sizeof(void*)));
#pragma omp parallel num_threads(threads)
    work(*table, slots, omp_get_thread_num(), omp_get_num_threads(), call);
  } else {
    work(*table, slots, 0, 1, call);
  }
  return call.first_fault == no_fault ? 0 : call.first_fault;
}

KILN_BUILTIN(kiln_run_builtin) {
  const auto* table = reinterpret_cast<const Table*>(python.to_bytes(arguments[0]));
  const auto* slots = reinterpret_cast<const int64_t*>(python.to_bytes(arguments[1]));
  const int threads = python.to_integer(arguments[2]);
  void* state = python.release_gil();
  const int64_t fault = kiln_run(table, slots, threads);
  python.acquire_gil(state);
  return python.from_integer(fault);
}

}  // namespace kiln
