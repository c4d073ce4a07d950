"""The unit of every cost model: an addition on one vector lane, or a byte moved to or from an outer cache."""

LAUNCH = 20_000  # One more kernel, and the barrier before it.
WORTH_THREADS = 300_000  # Below this, waking the other threads costs more than they save.
CACHE_BYTES = 256 * 1024  # What a thread can leave in cache between two passes over a row.
