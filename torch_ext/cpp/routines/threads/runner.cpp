// Runs a table of kernel launches.
//
// On an idle machine it borrows torch's OpenMP threads, which spin for a while after each of ATen's operators and would
// compete with any others. But a region ends only once all of them have turned up. After one has kept a call waiting,
// and where there is no OpenMP, our own helpers take over. rest.h says for how long.
#if defined(_OPENMP)
#include <omp.h>
#endif

#include "builtin.h"
#include "helpers.h"
#include "rest.h"

namespace kiln {
namespace {

int quota = INT32_MAX, cores_at_start = 1, calls = 0;
bool may_lack_pool = false;  // OpenMP may count on threads that a fork has left behind.
Helpers helpers;

#if defined(_OPENMP)

// The affinity mask can change at any time, and reading it is a system call.
int allowed_cores() {
  constexpr int64_t lifetime = 100 * millisecond;
  static thread_local int64_t read_at;
  static thread_local int cores;
  if (const int64_t now = nanoseconds(); !cores || now - read_at > lifetime) read_at = now, cores = omp_get_num_procs();
  return cores;
}

// The processor time of one thread, for others to read. It stands still where the system has no such clock.
struct ThreadClock {
#if defined(__linux__)
  void follow_this_thread() { pthread_getcpuclockid(pthread_self(), &clock); }
  int64_t operator()() const { return nanoseconds(clock); }

  clockid_t clock = CLOCK_MONOTONIC;
#else
  void follow_this_thread() {}
  int64_t operator()() const { return 0; }
#endif
};

int64_t run_in_parallel(Call& call, int threads, int torch_threads) {
  static thread_local Rest rest;  // Each calling thread has a pool of its own.
  static thread_local ThreadClock pool_clock;
  // A region smaller than ATen's would end the threads that it leaves out. Helpers would share a bound thread's core.
  const bool prefers_helpers = threads < torch_threads || rest.goes_on(nanoseconds(), pool_clock);
  if (may_lack_pool || (prefers_helpers && !omp_get_proc_bind())) return helpers.run(call, threads);
  int64_t finished = 0;
  ThreadClock clock;
#pragma omp parallel num_threads(threads)
  {
    take_part(call, omp_get_thread_num(), omp_get_num_threads());
    if (omp_get_thread_num() == 0) finished = nanoseconds();
    if (omp_get_thread_num() == 1) clock.follow_this_thread();
  }
  if (const int64_t now = nanoseconds(); now - finished > millisecond) rest.after_stall(now), pool_clock = clock;
  return call.first_fault;
}

#else

int allowed_cores() { return cores_at_start; }
int64_t run_in_parallel(Call& call, int threads, int) { return helpers.run(call, threads); }

#endif

int64_t run_alone(Call& call) { return take_part(call, 0, 1), call.first_fault; }

}  // namespace

KILN_EXPORT void kiln_describe_process(int usable, int limit, int is_forked) {
  cores_at_start = usable, quota = limit ? limit : INT32_MAX, may_lack_pool = is_forked;
}

// A forked child has none of its parent's other threads.
KILN_EXPORT void kiln_forget_threads() { calls = 0, new (&helpers) Helpers; }

// Returns 0, or the first fault.
KILN_EXPORT int64_t kiln_run(const Table* table, const int64_t* slots, int threads) {
  const int parts = table->is_parallel ? lesser(threads, quota) : 1, cores = parts > 1 ? lesser(allowed_cores(), quota) : 1;
  Queue* queues = aligned<Queue>(__builtin_alloca((parts + 1) * sizeof(Queue)));
  for (int queue = 0; queue < parts; ++queue) queues[queue] = {};
  Call call = {table, slots, queues, parts, cores, calls};
  const bool has_spare_core = parts > 1 && __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) < cores;
  const int64_t fault = has_spare_core ? run_in_parallel(call, lesser(parts, cores), threads) : run_alone(call);
  if (parts > 1) __atomic_sub_fetch(&calls, 1, __ATOMIC_RELAXED);
  return fault == no_fault ? 0 : fault;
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
