"""config.properties and model-config.yaml, as people save them."""

import pytest

from torchkiln.serving.config.files import read_yaml
from torchkiln.serving.config.model import model_settings, warn_of_unsupported
from torchkiln.serving.config.server import server_settings
from torchkiln.serving.errors import SettingError

PROPERTIES = """# A comment
inference_address=http://0.0.0.0:9090
load_models=a.mar,b=é.mar
enable_model_api=true
models={\\
  "a": {"1.0": {"batchSize": 4}}\\
}
"""
YAML = "minWorkers: 2\nbatchSize: 4\nkiln:\n  warmup: a.json\n  memory: 2 GiB\n"
SAVINGS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n") + "\n\n",
    "spaces around": lambda text: text.replace("s=", "s = ").replace(".mar,", ".mar , ").replace(": 4", " :  4"),
    "letter case": lambda text: text.replace("true", "TRUE").replace("load_m", "Load_M").replace("minW", "minw"),
}


def saved(tmp_path, text):
    (tmp_path / "file").write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / "file"


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, saving, caplog):
    server = server_settings(saved(tmp_path, SAVINGS[saving](PROPERTIES)), {}, {})
    assert (server.inference_address, server.load_models) == (("http", "0.0.0.0", 9090), ["a.mar", "b=é.mar"])
    assert server.enable_model_api and server.models == {"a": {"1.0": {"batchSize": 4}}} and not caplog.text
    model = model_settings(read_yaml(saved(tmp_path, SAVINGS[saving](YAML))), default_workers=1)
    assert (model.min_workers, model.max_workers, model.batch_size) == (2, 2, 4)
    assert (model.kiln.warmup, model.kiln.memory, model.kiln.compile_options) == (["a.json"], 2 << 30, {})


@pytest.mark.parametrize(
    "text, after",
    [("2ms", (0.002, None)), ("1.5 S", (1.5, None)), ("P99.9", (0, 99.9)), ("off", None), ("Never", None)],
)
def test_a_backups_delay_as_people_write_it(tmp_path, text, after):
    config = read_yaml(saved(tmp_path, f"kiln:\n  Backup:\n    after: {text}\n"))
    assert model_settings(config, default_workers=1).kiln.backup.after == after


def test_the_defaults_are_safe():
    settings = server_settings(None, {}, {"TS_ALLOWED_URLS": ".*", "TS_INFERENCE_ADDRESS": "http://0.0.0.0:1"})
    hosts = {settings.inference_address.host, settings.management_address.host, settings.metrics_address.host}
    assert hosts | {settings.grpc_inference_address, settings.grpc_management_address} == {"127.0.0.1"}
    assert not (settings.disable_token_authorization or settings.enable_model_api or settings.allowed_urls)


def test_the_environment_beats_flags_which_beat_the_file(tmp_path):
    file = saved(tmp_path, "enable_envvars_config=true\njob_queue_size=1\nnumber_of_gpu=1\nmax_request_size=1\n")
    settings = server_settings(file, {"job_queue_size": 2, "number_of_gpu": 2}, {"TS_JOB_QUEUE_SIZE": "3"})
    assert (settings.job_queue_size, settings.number_of_gpu, settings.max_request_size) == (3, 2, 1)


@pytest.mark.parametrize(
    "layers, workers",
    [
        ([], (7, 7)),
        ([{"maxWorkers": 3}], (1, 3)),
        ([{"minWorkers": 1, "maxWorkers": 4}, {"minWorkers": 2}], (2, 4)),
        ([{"minWorkers": 1, "maxWorkers": 1}, {"minWorkers": 2}], (2, 2)),
        ([{"minWorkers": 4}, {"maxWorkers": 2}], (1, 2)),
    ],
)
def test_bounds_on_workers_from_several_places(layers, workers):
    settings = model_settings(*layers, default_workers=7)
    assert (settings.min_workers, settings.max_workers) == workers


def test_keys_without_effect_are_named(tmp_path, caplog):
    server_settings(saved(tmp_path, "vmargs=-Xmx1g\nNUM_WORKERS=1\n"), {}, {})
    warn_of_unsupported({"parallelType": "tp", "useVenv": False, "own": 1}, "model")
    assert "vmargs is not supported" in caplog.text and "'num_workers' is unknown" in caplog.text
    assert "parallelType is not supported" in caplog.text and len(caplog.records) == 3


@pytest.mark.parametrize(
    "text, cause",
    [
        ("job_queue_size=many", "job_queue_size.*'many'"),
        ("inference_address=localhost:80", "inference_address: An address is"),
        ("inference_address=ftp://localhost:80", "inference_address: An address is"),
        ("inference_address=https://127.0.0.1:80", "private_key_file"),
        ("models={oops", "models: Expecting"),
        ("allowed_urls=(", "allowed_urls"),
        ("model_store=C:\\users\\me", "backslash"),
        ("model_store=$$KILN_UNSET$$", "KILN_UNSET"),
        ("servers=0", "servers: Write `auto`, or a number"),
        ("join=example", "join: Write host:port"),
        ("master_address=0.0.0.0:1", "one that they can reach"),
        ("instance_launcher=sh -c 'oops", "instance_launcher: No closing quotation"),
        ("a=1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_properties_name_the_cause(tmp_path, text, cause):
    with pytest.raises(SettingError, match=cause):
        server_settings(saved(tmp_path, text), {}, {})


ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("a: !!python/object/apply:os.getpid []", "not plain YAML"),
        ("batchSize:4", "space after the colon"),
        ("batchSize: 0", "batchSize"),
        ("minWorkers: 3\nmaxWorkers: 2", "less than"),
        ("kiln: {warm: a}", "kiln.warm"),
        ("kiln: {memory: 512}", "kiln.memory"),
        ("kiln: {backup: {after: 2}}", "kiln.backup.after: Write a time"),
        ("kiln: {backup: {budget: 10}}", "kiln.backup.budget"),
        pytest.param("a: " + "[" * 5000, "nested", id="deep"),
        pytest.param(ALIASES, "values", id="aliases"),
        pytest.param("#" * (2 << 20), "larger", id="large"),
    ],
)
def test_bad_yaml_names_the_cause(tmp_path, text, cause):
    with pytest.raises(SettingError, match=cause):
        model_settings(read_yaml(saved(tmp_path, text)), default_workers=1)
