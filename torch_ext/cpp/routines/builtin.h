// Lets Python call a routine as it calls its own built-in functions, which takes a tenth of the time that ctypes does.
// runtime/builtin.py hands over the few functions of CPython's stable ABI that this needs, so no build needs its headers.
#pragma once
#include "team.h"

namespace kiln {

struct Object;

struct Python {
  long long (*to_integer)(Object*);
  const char* (*to_bytes)(Object*);
  Object* (*from_integer)(long long);
  void* (*release_gil)();
  void (*acquire_gil)(void*);
};

static Python python;

KILN_EXPORT void kiln_bind_python(const Python* functions) { python = *functions; }

// METH_FASTCALL. Only our own code calls these, so they do not check their arguments.
#define KILN_BUILTIN(name) KILN_EXPORT Object* name([[maybe_unused]] Object* self, Object* const* arguments, ptrdiff_t)

}  // namespace kiln
