// Threads of our own, which a call never waits for unless they hold a task.
//
// A helper that the system has paused may wake long after its call has returned. So what it would then look at is a
// copy on the heap, which the last to leave frees.
#pragma once
#include <string.h>

#include <new>

#include "scheduler.h"

namespace kiln {

class Helpers {
 public:
  // Returns the first fault. They serve one call at a time, and a second one runs alone.
  int64_t run(const Call& call, int threads) {
    Job* job = Job::copy_of(call, threads);
    if (!job) return out_of_memory;
    const bool is_posted = threads > 1 && post(job);
    take_part(job->call, 0, is_posted ? threads : 1);
    if (is_posted) withdraw();
    const int64_t fault = job->call.first_fault;
    job->leave();
    return fault;
  }

 private:
  struct Job {
    Call call;
    void* memory;
    int threads, users = 1;

    static Job* copy_of(const Call& call, int threads) {
      const size_t queue_bytes = call.queue_count * sizeof(Queue), table_bytes = call.table->bytes();
      void* memory = calloc(alignof(Job) + sizeof(Job) + queue_bytes + table_bytes, 1);
      if (!memory) return nullptr;
      Job* job = new (aligned<Job>(memory)) Job{call, memory, threads};
      job->call.queues = reinterpret_cast<Queue*>(job + 1);
      job->call.table = static_cast<Table*>(memcpy(static_cast<void*>(job->call.queues + call.queue_count), call.table, table_bytes));
      return job;
    }

    void leave() {
      if (__atomic_sub_fetch(&users, 1, __ATOMIC_ACQ_REL) == 0) free(memory);
    }
  };

  bool post(Job* job) {
    pthread_mutex_lock(&lock);
    const bool is_free = !current;
    if (is_free) {
      current = job;
      __atomic_add_fetch(&posts, 1, __ATOMIC_RELAXED);
      for (pthread_t thread; started + 1 < job->threads && pthread_create(&thread, nullptr, serve, this) == 0; ++started) {
        pthread_detach(thread);
      }
    }
    pthread_mutex_unlock(&lock);
    if (is_free) pthread_cond_broadcast(&is_posted);
    return is_free;
  }

  void withdraw() {
    pthread_mutex_lock(&lock);
    current = nullptr;
    pthread_mutex_unlock(&lock);
  }

  // The job of the latest post, once there has been one after `seen`. Null if that has already ended.
  Job* next_job(int64_t& seen) {
    for (long tries = 0; tries < spins + yields / 16 && __atomic_load_n(&posts, __ATOMIC_RELAXED) == seen; ++tries) pause(tries);
    pthread_mutex_lock(&lock);
    while (posts == seen) pthread_cond_wait(&is_posted, &lock);
    seen = posts;
    Job* job = current;
    if (job) __atomic_add_fetch(&job->users, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock);
    return job;
  }

  static void* serve(void* helpers) {
    Helpers& self = *static_cast<Helpers*>(helpers);
    const int thread = __atomic_add_fetch(&self.numbered, 1, __ATOMIC_RELAXED);
    for (int64_t seen = 0;;) {
      if (Job* job = self.next_job(seen)) {
        if (thread < job->threads) take_part(job->call, thread, job->threads);
        job->leave();
      }
    }
  }

  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t is_posted = PTHREAD_COND_INITIALIZER;
  Job* current = nullptr;
  int64_t posts = 0;
  int started = 0, numbered = 0;
};

}  // namespace kiln
