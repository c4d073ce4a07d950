// A segment's launches, as runtime/table.py writes them. Exported programs have runners of their own that read it too.
#pragma once
#include "loops.h"

namespace kiln {

// In the unit of units.py.
constexpr int64_t part_work = 75'000;   // Less is not worth another thread.
constexpr int64_t task_work = 250'000;  // Less is not worth claiming.

struct Argument {
  int64_t slot, offset;
  // Slot 0 holds zero. With no slot, the offset holds a number that the kernel takes by address.
  int64_t value(const int64_t* slots) const { return slot < 0 ? int64_t(&offset) : slots[slot] + offset; }
};

struct Launch {
  Kernel kernel;
  int64_t owner;  // The queue of a kernel that is not cut into parts, or -1.
  int64_t starts_round;
  int64_t count;

  const Argument* arguments() const { return reinterpret_cast<const Argument*>(this + 1); }
  const Launch* next() const { return reinterpret_cast<const Launch*>(arguments() + count); }
  int64_t work() const { return arguments()[count - 1].offset; }
  int parts(int queues) const { return owner < 0 ? lesser(greater(work() / part_work, 2), queues) : 1; }
};

struct Table {
  int64_t launches, is_parallel, max_arguments;
  const Launch* first() const { return reinterpret_cast<const Launch*>(this + 1); }

  size_t bytes() const {
    const Launch* end = first();
    for (int64_t i = 0; i < launches; ++i) end = end->next();
    return uintptr_t(end) - uintptr_t(this);
  }
};

}  // namespace kiln
