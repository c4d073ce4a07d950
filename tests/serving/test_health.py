"""Checks of the hardware: NVML through a library that imitates the driver's, and the operator's hooks."""

import os
import subprocess
import sys

import pytest

from tests.serving.harness import archive, serving, serving_store

pytestmark = pytest.mark.slow

# By NVML's index: sound; no ECC; fallen off the bus; memory errors; another job's; exclusive; divided by MIG.
# A handle is the index, or 9 for the MIG instance. 3 is "not supported", 4 "no permission", 6 "not found", 15 "lost".
DRIVER = """
#include <cstdio>
#include <cstring>
using Count = unsigned long long;
extern "C" {
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 7; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned at, long* gpu) { *gpu = at + 100; return at == 2 ? 15 : at == 4 ? 4 : 0; }
int nvmlDeviceGetHandleByUUID(char* uuid, long* gpu) { *gpu = uuid[4] - '0' + 100; return 0; }
int nvmlDeviceGetUUID(long gpu, char* uuid, unsigned) {
  std::sprintf(uuid, "%s-%ld0000000-0000-0000-0000-000000000000", gpu == 109 ? "MIG" : "GPU", gpu - 100);
  return 0;
}
int nvmlDeviceGetName(long gpu, char* name, unsigned) { std::strcpy(name, gpu == 101 ? "Fast" : "Slow"); return 0; }
int nvmlDeviceGetMemoryInfo(long gpu, Count* total) { *total = gpu == 109 ? 5 : 40; return gpu == 106 ? 4 : 0; }
int nvmlDeviceGetTotalEccErrors(long gpu, int, int, Count* errors) {
  *errors = gpu == 103 ? 7 : 0;
  return gpu == 101 ? 3 : gpu > 105 ? 4 : 0;
}
int nvmlDeviceGetComputeMode(long gpu, int* mode) { *mode = gpu == 105 ? 3 : 0; return 0; }
int nvmlDeviceGetMigMode(long gpu, unsigned* now, unsigned*) { *now = 1; return gpu == 106 ? 0 : 3; }
int nvmlDeviceGetMaxMigDeviceCount(long, unsigned* count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long, unsigned at, long* gpu) { *gpu = 109; return at == 1 ? 0 : 6; }
}
"""
# CUDA puts the fast card first.
CUDA = """
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { *count = 5; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = "10356"[ordinal] - '0'; return 0; }
int cuDeviceGetUuid(char* uuid, int device) { uuid[0] = device << 4; return 0; }
}
"""
GPUS = "from torchkiln.serving.model_server.hardware.gpus import *\n"
SELF_TEST = "-m", "torchkiln.serving.model_server.hardware.self_test"


def uuid(digit, kind="GPU"):
    return f"{kind}-{digit}0000000-0000-0000-0000-000000000000"


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    """The environments in which NVML alone is found, and CUDA too."""
    folders = []
    for name, source in ("libnvidia-ml.so.1", DRIVER), ("libcuda.so.1", CUDA):
        folders.append(tmp_path_factory.mktemp("driver"))
        build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folders[-1] / name]
        subprocess.run(build, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folders[0])}, {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folders))}


def python(driver, *arguments, **more):
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    return subprocess.run([sys.executable, *arguments], env=environment | driver | more, capture_output=True, text=True)


def test_nvml_finds_the_gpus_in_cudas_order_and_only_their_real_faults(drivers):
    script = GPUS + "for gpu in read_gpus(): print(*gpu, gpu_fault(gpu.id))"
    assert python(drivers[1], "-c", f"{script}\nprint(gpu_fault('{uuid(6)}'))").stdout.splitlines() == [
        f"{uuid(1)} Fast 40 None",
        f"{uuid(0)} Slow 40 None",
        f"{uuid(3)} Slow 40 NVML counts 7 uncorrected memory errors",
        f"{uuid(5)} Slow 40 None",
        f"{uuid(9, 'MIG')} Slow 5 None",
        "lost-2 unknown GPU 0 NVML says: GPU is lost",
        "None",
    ]


@pytest.mark.parametrize(
    "visible, expected",
    [("2, 0,-1,1", [uuid(3), uuid(1)]), (f"GPU-5,{uuid(9, 'MIG')},GPU-,0", [uuid(5), uuid(9, "MIG")]), ("", [])],
)
def test_visible_devices_are_read_as_cuda_reads_them(drivers, visible, expected):
    script = GPUS + "print([gpu.id for gpu in read_gpus()])"
    assert python(drivers[1], "-c", script, CUDA_VISIBLE_DEVICES=visible).stdout == f"{expected}\n"


@pytest.mark.parametrize("fleet", [[], ["--servers", 1]])
def test_a_worker_finds_its_gpu_by_uuid(drivers, tmp_path, fleet):
    (tmp_path / "where.py").write_text(
        "import os\ndef handle(rows, context):\n"
        "    return [os.environ['CUDA_VISIBLE_DEVICES'].split(',')[context.system_properties['gpu_id']]]"
    )
    environment = drivers[1] | {"CUDA_VISIBLE_DEVICES": "3"}
    with serving(tmp_path, "where.py", "--dt", *fleet, environment=environment) as client:
        assert client.ask("where").text == uuid(5)


def test_the_self_test_passes_the_cores_and_an_exclusive_gpu_and_fails_one_that_cannot_compute(drivers):
    assert [python(drivers[0], *SELF_TEST, *gpu).returncode for gpu in ([], [uuid(5)])] == [0, 0]
    assert "it cannot compute" in python(drivers[0], *SELF_TEST, uuid(0)).stderr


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
