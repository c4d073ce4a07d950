import pytest

from torchkiln.torch_ext.toolchain import ISAS, SettingError, current_isa, current_toolchain, supported_isas
from torchkiln.torch_ext.toolchain.isa import choose_isa, isas_for

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}


@pytest.mark.parametrize(
    ("machine", "features", "cap", "expected"),
    [
        ("x86_64", AVX512, "", "avx512"),
        ("x86_64", AVX512, " AVX2 ", "avx2"),
        ("x86_64", AVX512, "avx 512", "avx512"),
        ("x86_64", AVX512, "neon", "generic"),
        ("x86_64", AVX512 - {"avx512bw"}, "", "avx2"),
        ("x86_64", AVX2, "avx512", "avx2"),
        ("x86_64", AVX2 - {"fma"}, "", "generic"),
        ("aarch64", set(), "", "neon"),
        ("arm64", set(), "avx2", "neon"),
        ("arm64", set(), "Generic", "generic"),
        ("riscv64", set(), "", "generic"),
    ],
)
def test_the_best_instruction_set_within_the_cap_is_chosen(machine, features, cap, expected):
    assert choose_isa(isas_for(machine, features), cap) == ISAS[expected]


def test_an_unknown_cap_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("KILN_ISA", "sse9")
    with pytest.raises(SettingError, match=r"'sse9'.*avx512, avx2, neon, generic"):
        current_isa()


@pytest.mark.parametrize("isa", supported_isas(), ids=lambda isa: isa.name)
def test_the_compiler_is_told_the_chosen_instruction_set(isa, monkeypatch):
    monkeypatch.setenv("KILN_ISA", isa.name)
    source = """
        #include "team.h"
        KILN_EXPORT int vector_bytes() {
        #if defined(__AVX512BW__)
          return 64;
        #elif defined(__AVX2__)
          return 32;
        #elif defined(__ARM_NEON) || defined(KILN_GENERIC)
          return 16;
        #endif
        }
    """
    assert current_toolchain().build(source).result().vector_bytes() == isa.vector_bytes
