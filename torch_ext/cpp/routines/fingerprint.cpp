// Compares weights with what they held when they were frozen. freezing/fingerprints.py writes the tables.
#include <time.h>

#include "builtin.h"

namespace kiln {
namespace {

// 32 bytes. Reading them costs one cache miss, as a single element would.
struct Probe {
  const char* address;
  uint64_t hash;
};

struct Block {
  const char* address;
  int64_t bytes;
  uint64_t hash;
};

// The first `always` items are checked on every call, and the others in rotation.
template <class Item>
struct Rota {
  const Item* items;
  int64_t count, always, next;
  int64_t credit;  // Nanoseconds that the rotation may spend. It goes into debt by one batch at most.
};

struct Watch {
  Rota<Probe> probes;
  Rota<Block> blocks;
};

typedef uint32_t Lanes __attribute__((vector_size(32)));

// Each step is a bijection of its lane, so a change within one word of a lane always shows.
inline Lanes mixed(Lanes state, const char* data) {
  Lanes words;
  __builtin_memcpy(&words, data, sizeof words);
  state = (state ^ words) * 0x9E3779B1u;
  return state << 13 | state >> 19;
}

uint64_t hash_of(const Block& block) {
  constexpr int chains = 4, step = chains * sizeof(Lanes);
  Lanes states[chains] = {};
  for (int64_t at = 0; at + step < block.bytes; at += step)
    for (int i = 0; i < chains; ++i) states[i] = mixed(states[i], block.address + at + i * sizeof(Lanes));
  char padded[step];
  const char* tail = block.address + block.bytes - step;  // It may overlap what has been read.
  if (block.bytes < step) {
    __builtin_memset(padded, 0, step);
    tail = static_cast<char*>(__builtin_memcpy(padded, block.address, block.bytes));
  }
  Lanes total = {};
  for (int i = 0; i < chains; ++i) {
    const Lanes state = mixed(states[i], tail + i * sizeof(Lanes));
    total = mixed(total, reinterpret_cast<const char*>(&state));
  }
  uint64_t hash = 0;
  for (int lane = 0; lane < 8; ++lane) hash = (hash ^ hash >> 32 ^ total[lane]) * 0x9E3779B97F4A7C15u;
  return hash;
}

inline uint64_t hash_of(const Probe& probe) {
  uint64_t words[4], hash = 0;
  __builtin_memcpy(words, probe.address, sizeof words);
  for (const uint64_t word : words) hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15u;
  return hash;
}

// No early exit, so that the cache misses overlap.
template <class Item>
bool any_differs(const Item* items, int64_t count) {
  uint64_t found = 0;
  for (int64_t i = 0; i < count; ++i) found |= hash_of(items[i]) ^ items[i].hash;
  return found;
}

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

template <class Item>
bool has_changed(Rota<Item>& rota, int64_t batch, int64_t nanoseconds) {
  if (any_differs(rota.items, rota.always)) return true;
  const int64_t others = rota.count - rota.always;
  rota.credit += nanoseconds;
  for (int64_t left = others; left > 0 && rota.credit > 0;) {
    const int64_t start = now(), count = batch < others - rota.next ? batch : others - rota.next;
    if (any_differs(rota.items + rota.always + rota.next, count)) return true;
    rota.next = (rota.next + count) % others;
    left -= count;
    rota.credit -= now() - start;
  }
  if (rota.credit > 0) rota.credit = 0;
  return false;
}

}  // namespace

KILN_EXPORT void kiln_hash_blocks(Block* blocks, int64_t count) {
  for (int64_t i = 0; i < count; ++i) blocks[i].hash = hash_of(blocks[i]);
}

KILN_EXPORT void kiln_hash_probes(Probe* probes, int64_t count) {
  for (int64_t i = 0; i < count; ++i) probes[i].hash = hash_of(probes[i]);
}

// `self` is the watch's address. Takes the weights, and the nanoseconds that each rotation may spend.
KILN_BUILTIN(kiln_has_changed) {
  Watch& watch = *reinterpret_cast<Watch*>(python.to_integer(self));
  // The probes' cache misses pass while the small weights are hashed.
  for (int64_t i = 0; i < watch.probes.always && i < 64; ++i) __builtin_prefetch(watch.probes.items[i].address);
  const int64_t nanoseconds = python.to_integer(arguments[1]);
  return python.from_integer(has_changed(watch.blocks, 1, nanoseconds) || has_changed(watch.probes, 256, nanoseconds));
}

}  // namespace kiln
