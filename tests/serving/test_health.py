"""Checks of the hardware: NVML through a library that imitates the driver's, and the operator's hooks."""

import os
import subprocess
import sys

import pytest

from tests.serving.harness import archive, serving_store

# Of four GPUs, one is sound, one has no ECC, one has memory errors, and one has fallen off the bus.
DRIVER = """
#include <cstring>
using Count = unsigned long long;
extern "C" {
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* handle) { *handle = index + 1; return index == 3 ? 15 : 0; }
int nvmlDeviceGetName(long, char* name, unsigned) { std::strcpy(name, "Imitation"); return 0; }
int nvmlDeviceGetMemoryInfo(long, Count* total) { *total = 1 << 30; return 0; }
int nvmlDeviceGetTotalEccErrors(long gpu, int, int, Count* out) { *out = gpu == 3 ? 7 : 0; return gpu == 2 ? 3 : 0; }
}
"""


@pytest.fixture(scope="module")
def with_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}

    def python(*arguments, **more):
        variables = environment | {"LD_LIBRARY_PATH": str(folder)} | more
        return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)

    return python


def test_nvml_finds_the_gpus_and_their_faults(with_driver):
    script = "from torchkiln.serving.hardware.gpus import *\nfor gpu in read_gpus(): print(*gpu, gpu_fault(gpu.id))"
    assert with_driver("-c", script).stdout.splitlines() == [
        "0 Imitation 1073741824 None",
        "1 Imitation 1073741824 None",
        "2 Imitation 1073741824 NVML counts 7 uncorrected memory errors",
        "3 unknown GPU 0 NVML says: GPU is lost",
    ]
    assert with_driver("-c", script, CUDA_VISIBLE_DEVICES="1").stdout == "1 Imitation 1073741824 None\n"


def test_the_self_test_passes_the_cores_and_fails_a_gpu_that_cannot_compute(with_driver):
    assert with_driver("-m", "torchkiln.serving.hardware.self_test").returncode == 0
    assert "it cannot compute" in with_driver("-m", "torchkiln.serving.hardware.self_test", "0").stderr


def test_a_failing_device_is_vacated_repaired_and_used_again(tmp_path):
    (tmp_path / "check").write_text('! test -e "broken-$KILN_SERVER" || { echo "the fan has stopped"; exit 1; }')
    (tmp_path / "repair").write_text(
        'echo "$KILN_DEVICE: $KILN_FAULT" > called; until test -e go; do sleep 0.05; done; rm "broken-$KILN_SERVER"'
    )
    settings = "hardware_check_seconds=0.5", "hardware_check_command=sh check", "hardware_repair_command=sh repair"
    with serving_store(tmp_path, "--servers", 2, *(f"--set={each}" for each in settings)) as client:

        def homes():
            return sorted(each["server"] for each in client.describe()["workers"])

        client.register(archive(tmp_path, "probe", minWorkers=2)).raise_for_status()
        with client.under_load(threads=2, sleep=0.02):
            (tmp_path / "broken-server-0").touch()
            client.wait_for(lambda: (tmp_path / "called").exists() and homes() == ["server-1"] * 2)
            assert client.status()["servers"][0]["devices"][0]["fault"] == "the fan has stopped"
            (tmp_path / "go").touch()
            client.wait_for(lambda: homes() == ["server-0", "server-1"])
    assert (tmp_path / "called").read_text() == "cpu: the fan has stopped\n"
