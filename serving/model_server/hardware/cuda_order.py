"""Run as a module, this prints the GPUs' UUIDs in the order in which CUDA numbers them.

It is a process of its own because CUDA reads its variables once, and cannot be unloaded.
"""

import ctypes
import uuid

if __name__ == "__main__":
    cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    found = ctypes.create_string_buffer(16)
    if cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0:
        for ordinal in range(count.value):
            if cuda.cuDeviceGet(ctypes.byref(device), ordinal) == cuda.cuDeviceGetUuid(found, device) == 0:
                print(f"GPU-{uuid.UUID(bytes=found.raw)}")
