"""Holds every contestant to AVX2. MLAS, which is in ONNX Runtime and OpenVINO, has no setting for that."""

from torchkiln.torch_ext.toolchain import current_toolchain

# For the libraries that come with torch, and so have asked the CPU before `hide_avx512` can be called.
AVX2_SETTINGS = {
    "KILN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

# Linux can make CPUID fault in one process, whose handler then gives the answer.
_SOURCE = """
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int, siginfo_t* fault, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const bool is_cpuid = fault->si_code == SI_KERNEL && *reinterpret_cast<unsigned short*>(registers[REG_RIP]) == 0xa20f;
  if (!is_cpuid) return void(signal(SIGSEGV, SIG_DFL));
  const unsigned leaf = registers[REG_RAX], part = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, part, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && part == 0) b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

extern "C" __attribute__((visibility("default"))) int hide() {
  if (!__builtin_cpu_supports("avx512f")) return 0;
  struct sigaction action = {};
  action.sa_sigaction = answer, action.sa_flags = SA_SIGINFO;
  return sigaction(SIGSEGV, &action, nullptr) || allow_cpuid(0);
}
"""


def hide_avx512() -> None:
    """From this thread and those that it starts."""
    toolchain = current_toolchain()
    assert toolchain is not None
    if toolchain.build(_SOURCE).result().hide():
        raise RuntimeError("--avx2 needs a CPU without AVX-512, or one with `cpuid_fault` in /proc/cpuinfo.")
