"""A slip in a settings file, a flag or the environment is refused, and never turns a protection off."""

import re
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from typer.testing import CliRunner

from torchkiln.cli.main import app
from torchkiln.serving.archives.manifest import loose_handler
from torchkiln.serving.config.files import read_yaml
from torchkiln.serving.config.model import model_settings
from torchkiln.serving.config.server import properties_file, server_settings
from torchkiln.serving.errors import InvalidModel, SettingError

TLS = f"private_key_file={__file__}\ncertificate_file={__file__}\n"
HTTPS = f"{TLS}inference_address=https://0.0.0.0:8443\n"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(text="", flags=(), environment=(), port=None):
    Path("config.properties").write_text(text)
    return server_settings(Path("config.properties"), dict(flags), dict(environment), port)


def model_of(text, *weaker):
    Path("model-config.yaml").write_text(text)
    return model_settings(*weaker, read_yaml(Path("model-config.yaml")), default_workers=1)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("inference_adress=https://a:1", "Did you mean inference_address?"),
        ("enableGrpcSsl=true", "Did you mean enable_grpc_ssl?"),
        ("enable-grpc-tls=true", "Did you mean enable_grpc_ssl?"),
        ("disable_token_auth=false", "Did you mean disable_token_authorization?"),
        ("TS_BLACKLIST_ENV_VARS=A", "Did you mean blacklist_env_vars?"),
        ("torchserve.instance_launcher=bwrap", "Did you mean instance_launcher?"),
        (
            "job_queue_sise=3\nprivate_key=a",
            "job_queue_size? private_key is not a setting. Did you mean private_key_file?",
        ),
        ("use_tls=true", "TLS is set by https://"),
        ("export inference_address=https://a:1", "without `export`"),
        ("kiln.idempotent=false", "model-config.yaml"),
        ("enable_model_api=false\nENABLE_MODEL_API=true", "enable_model_api is set twice"),
        ("model_store=store\\\nenable_grpc_ssl=true", "makes it a part of model_store"),
        ("blacklist_env_vars=$$KILN_EMPTY$$", "variable that is empty"),
        ("blacklist_env_vars=A,B", "without spaces, quotes or commas"),
        ('blacklist_env_vars=".*KEY"', "without spaces, quotes or commas"),
        ("blacklist_env_vars=.*KEY # ours", "without spaces, quotes or commas"),
        ("blacklist_env_vars=AWS_*", "write .*"),
        (f"{HTTPS}enable_grpc_ssl", "enable_grpc_ssl has no value"),
        (TLS, "nothing would use TLS"),
        ("inference_key_file=keys", "Did you mean inference_keys_file?"),
        ("api_key=abc", "Keys go in inference_keys_file"),
        ("inference_keys_file=a\ninference_keys_file=b", "inference_keys_file is set twice"),
        ("management_keys_file=$$KILN_EMPTY$$", "variable that is empty"),
        ("management_keys_file=a\ndisable_token_authorization=true", "--disable-token-auth asks for none"),
    ],
)
def test_slips_in_properties(monkeypatch, text, cause):
    monkeypatch.setenv("KILN_EMPTY", "")
    with pytest.raises(SettingError, match=re.escape(cause)):
        settings_of(text)


def test_no_key_of_torchserve_is_taken_for_a_slip():
    with zipfile.ZipFile(metadata.distribution("torchserve").locate_file("ts/frontend/model-server.jar")) as jar:
        code = jar.read("org/pytorch/serve/util/ConfigManager.class")
    # Its constants in snake case, each after a tag and its length.
    found = (code[each.end() :][: each[1][0]] for each in re.finditer(rb"\x01\x00([\x01-\x40])", code))
    keys = {each.decode() for each in found if re.fullmatch(rb"[a-z]+(_[a-z]+)+", each)}
    assert {"keystore_pass", "model_server_home", "enable_grpc_ssl"} <= keys
    keys |= {"tsConfigFile", "version", "keystore", "vmargs", "debug"}
    lines = (f"{key}={'false' * (key == 'enable_grpc_ssl')}\n" for key in keys)
    assert settings_of("".join(lines)) == settings_of()


def test_a_repeated_key_on_which_no_safety_hangs_has_its_last_value():
    assert settings_of("job_queue_size=1\njob_queue_size=2").job_queue_size == 2


@pytest.mark.parametrize("backslash", ["\\", "\\\\"])
def test_a_pattern_keeps_its_backslashes(backslash):
    settings = settings_of(f"blacklist_env_vars={backslash}w+_KEY\nallowed_urls=https\\://a{backslash}.example/.*")
    assert settings.blacklist_env_vars.fullmatch("AWS_KEY")
    assert [bool(settings.allowed_urls[0].fullmatch(f"https://a{each}example/m")) for each in ".-"] == [True, False]


def test_the_environment_opens_nothing_unless_it_is_let_in(caplog):
    environment = {"TS_DISABLE_TOKEN_AUTHORIZATION": "true", "TS_ENABLE_MODEL_API": "true", "TS_NODE_DEBUG": "1"}
    settings = settings_of(environment=environment)
    assert not (settings.disable_token_authorization or settings.enable_model_api)
    assert "TS_DISABLE_TOKEN_AUTHORIZATION is ignored" in caplog.text and len(caplog.records) == 2
    settings = settings_of("enable_envvars_config=yes\ndisable_token_authorization=false", environment=environment)
    assert settings.disable_token_authorization and "TS_DISABLE_TOKEN_AUTHORIZATION overrides" in caplog.text


def test_torchserves_variable_for_the_keys_lifetime():
    settings = settings_of("enable_envvars_config=true", environment={"TS_TOKEN_EXPIRATION_TIME_MIN": "5"})
    assert settings.token_expiration_min == 5


@pytest.mark.parametrize(
    "text, variable, cause",
    [
        ("", "TS_INFERENCE_KEYS_FILE=keys", "only read with enable_envvars_config"),
        ("", "TS_ACCESS_LOG=true", "only read with enable_envvars_config"),
        ("", "TS_INFERENCE_ADDRESS=https://0.0.0.0:1", "only read with enable_envvars_config"),
        ("", "TS_BLACKLIST_ENV_VARS=A", "only read with enable_envvars_config"),
        ("enable_model_api=true", "TS_ENABLE_MODEL_API=false", "only read with enable_envvars_config"),
        ("management_address=http://0.0.0.0:1", "TS_MANAGEMENT_ADDRESS=http://127.0.0.1:1", "only read with"),
        ("enable_envvars_config=true\nallowed_urls=.*", "TS_ALLOWED_URLS=a", "only read with use_env_allowed_urls"),
        ("enable_envvars_config=true", "TS_JOB_QUEUE_SISE=1", "Did you mean TS_JOB_QUEUE_SIZE"),
        ("", "TS_ENABLE_GRPC_SLL=true", "Did you mean TS_ENABLE_GRPC_SSL"),
        ("", "TS_CONFIGFILE=tls.properties", "Did you mean TS_CONFIG_FILE"),
    ],
)
def test_slips_in_the_environment(text, variable, cause):
    with pytest.raises(SettingError, match=cause):
        settings_of(text, environment=[variable.split("=")])


def test_port_changes_only_the_numbers():
    settings = settings_of(f"{HTTPS}management_address=unix:s", {"grpc_management_port": 7}, port=9000)
    addresses = settings.inference_address, settings.management_address, settings.metrics_address
    assert list(map(str, addresses)) == ["https://0.0.0.0:9000", "unix:s", "http://127.0.0.1:9002"]
    assert (settings.grpc_inference_port, settings.grpc_management_port) == (9003, 7)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("--set blacklist_env_var=A", "Did you mean blacklist_env_vars"),
        ("--set sandbox=on", "sandbox is not a setting"),
        ("--set instance_launcher=", "has no value"),
        ("--inference-keys-file=", "inference_keys_file has no value"),
        ("--set inference_address=http://127.0.0.1:0", "nothing would use TLS"),
        ("--models all --disable-token-auth false", "takes no 'false'"),
    ],
)
def test_slips_in_flags(arguments, cause):
    Path("config.properties").write_text(HTTPS)
    result = CliRunner().invoke(app, ["serve", "--model-store", "absent", *arguments.split()])
    assert result.exit_code == 1 and cause in result.output


@pytest.mark.parametrize(
    "text, cause",
    [
        (
            "batch_size: 8\nklin: {idempotent: false}",
            "Did you mean batchSize? klin is not a setting. Did you mean kiln?",
        ),
        ("maxWorker: 2", "Did you mean maxWorkers?"),
        ("clientTimeout: 5", "Did you mean clientTimeoutInMills?"),
        ("kiln: {cores: 1}\nkilm: {memory: 1 GiB}", "Did you mean kiln?"),
        ("torchkiln: {memory: 1 GiB}", "Did you mean kiln?"),
        ("server: {idempotent: false}", "Did you mean kiln?"),
        ("kiln: {idempotant: false}", "kiln.idempotant is not a setting. Did you mean idempotent?"),
        ("kiln: {backup: {cancle: false}}", "kiln.backup.cancle is not a setting. Did you mean cancel?"),
        ("idempotent: false", "indented under `kiln:`"),
        ("memory: 2 GiB", "indented under `kiln:`"),
        ("kiln:\ncores: 2", "indented under `kiln:`"),
        ("kiln.memory: 2 GiB", "with `memory:` indented under it"),
        ("handler:\n  a: 1\n  kiln:\n    memory: 2 GiB", "no effect under handler"),
        ("kiln: {idempotent: false}\nkiln: {cores: 1}", "line 2 repeats the key kiln"),
        ("kiln: {idempotent: false}\nKiln: {cores: 1}", "Kiln is set twice"),
    ],
)
def test_slips_in_a_models_file(text, cause):
    with pytest.raises(SettingError, match=re.escape(cause)):
        model_of(text)


def test_a_handlers_own_keys_are_no_slips():
    own = "patch_size num_workers max_batch_size max_tokens kind device memory options inputs warmup timeout pt2 Device"
    text = "".join(f"{key}: 1\n" for key in [*own.split(), "batch_size", "parallelLevel", "maxNumSequence"])
    assert model_of(f"{text}batchSize: 4\nhandler: {{batch_size: 2}}\n").batch_size == 4


def test_an_archives_kiln_section_keeps_the_operators():
    operators = {"kiln": {"idempotent": False, "memory": "1 GiB", "backup": {"after": "never"}}}
    kiln = model_of("Kiln: {cores: 2, Backup: {cancel: false}}", operators).kiln
    assert (kiln.idempotent, kiln.memory, kiln.cores) == (False, 1 << 30, 2)
    assert (kiln.backup.after, kiln.backup.cancel) == (None, False)


def test_settings_for_a_version_that_is_written_another_way():
    settings = settings_of('models={"a": {"1": {"batchSize": 2}}}')
    assert settings.layers_for("a", "2.0")[-1] == {}
    with pytest.raises(SettingError, match=r"settings for a 1\. Did you mean a 1\.0"):
        settings.layers_for("a", "1.0")


@pytest.mark.parametrize("name", ["model-config.yml", "model_config.yaml", "Model-Config.yaml.txt"])
def test_a_models_file_under_a_wrong_name(name):
    for other in "handler.py", "model-config.yaml~", "model-config.yaml.1.bak":
        Path(other).write_text("batchSize: 2")
    Path(name).write_text("layers: 3")
    assert loose_handler("handler.py", {}).config() == {}
    Path(name).write_text("kiln: {idempotent: false}")
    with pytest.raises(InvalidModel, match=r"Did you mean model-config\.yaml"):
        loose_handler("handler.py", {})


@pytest.mark.parametrize("name", ["config.propertes", "Config.properties", "config.properties.txt"])
def test_properties_under_a_wrong_name(name):
    Path("config.properties.bak").touch()
    assert properties_file(None) is None
    Path(name).touch()
    with pytest.raises(SettingError, match=r"Did you mean config\.properties"):
        properties_file(None)


def test_a_models_file_packed_as_an_extra_file():
    Path("model-config.yaml").write_text("kiln: {idempotent: false}")
    result = CliRunner().invoke(app, ["archive", "--model-name=a", "--handler=base_handler", "--extra-files=*.yaml"])
    assert result.exit_code == 1 and "Pass it as --config-file" in result.output


def test_a_refusal_does_not_quote_what_may_be_a_secret():
    for attempt in (
        lambda: settings_of("instance_launcher=docker run -e TOKEN=hunter2 'oops"),
        lambda: model_of("handler:\n  token: hunter2: oops"),
    ):
        with pytest.raises(SettingError, match=r"No closing quotation|line 2") as refusal:
            attempt()
        assert "hunter2" not in str(refusal.value)
