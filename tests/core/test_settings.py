import subprocess
import sys
from importlib import import_module

import pytest

from core.cli import main
from core.cli.flags import parse_settings
from core.errors import StartupError
from core.plugins import Registry
from core.plugins.configuration import configure
from core.settings import EngineSettings
from core_api.settings import ServeSettings


def parse(*argv, command="serve"):
    registry = Registry.discover()
    return parse_settings(registry.commands[command], [*map(str, argv)], registry)


def test_vllm_flags_in_either_spelling():
    settings = parse(
        *("some_model", "--max_model_len=2K", "--max-num-seqs", "3", "--dtype", "half"),
        *("--no-enable_prefix_caching", "--enforce-eager", "--served-model-name", "a", "b"),
        *("--kernel", "linear=reference", "--kernel=rms_norm=cpu", "--hf-overrides", '{"a_b": 1}'),
    )
    assert settings.model_dump(exclude_unset=True, exclude={"cache_dir", "platform"}) == {
        "model": "some_model",
        "max_model_len": 2048,
        "max_num_seqs": 3,
        "dtype": "float16",
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "served_model_name": ["a", "b"],
        "kernel": {"linear": "reference", "rms_norm": "cpu"},
        "hf_overrides": {"a_b": 1},
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "port: 1\nmax-num-seqs: 1\nblock_size: 32\nseed:\nkernel: {rope: cpu}\n"),
        ("a.toml", 'port = 1\nmax-num-seqs = 1\nblock_size = 32\n[kernel]\nrope = "cpu"\n'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flag_over_variable_over_file(tmp_path, monkeypatch, name, text, encoding):
    path = tmp_path / name
    path.write_text(text, encoding, newline="\r\n")
    monkeypatch.setenv("CORE_PORT", "2")
    monkeypatch.setenv("CORE_MAX_NUM_SEQS", "2")
    monkeypatch.setenv("CORE_HF_OVERRIDES", '{"x": [1]}')
    settings = parse("--config", path, "--port", 3)
    assert (settings.port, settings.max_num_seqs, settings.block_size) == (3, 2, 32)
    assert (settings.kernel, settings.hf_overrides) == ({"rope": "cpu"}, {"x": [1]})
    assert parse("--config", path, command="kernels").block_size == 32  # `port` is passed over


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--max-model-length", "5"], "Did you mean --max-model-len"),
        (["--max-model-len", "many"], "--max-model-len should be a valid integer.*'many'"),
        (["--gpu-memory-utilization", "90"], "less than or equal to 1"),
        (["--max-model-len", "1"], "greater than or equal to 2"),
        (["--config", "~nobody-here/a.yaml"], "Cannot read ~nobody-here"),
        (["--dtype", "int3"], "--dtype should be 'auto'"),
        (["--kernel", "linear"], "OP=PROVIDER"),
        (["--hf-overrides", "{"], "--hf-overrides is not valid JSON"),
        (["a", "--model", "b"], "Keep one"),
        (["a", "b"], "Unexpected argument 'b'"),
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
    ],
)
def test_bad_flags(argv, message):
    with pytest.raises(StartupError, match=message):
        parse(*argv)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prot: 1", "Did you mean port"),
        ("port: 1\nport: 2", "line 2 repeats 'port'"),
        ("block-size: 16\nblock_size: 32", "twice"),
        ("model: caf\udce9", "is not UTF-8"),
        ("- port", "should hold keys"),
        ("port: [", "Cannot parse"),
        ("block-size: yes", "a.yml: block-size should be a number"),
        ("seed: 2024-13-45", "seed should be a valid integer"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "a.yml").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(StartupError, match=message):
        parse("--config", tmp_path / "a.yml")


def test_a_flag_or_a_variable_replaces_a_files_whole_object(tmp_path, monkeypatch):
    text = "\ufeffhf-overrides: {a: 1}\nkernel: {rope: cpu}\nchat-template: |\r\n  é\r\n"
    (path := tmp_path / "a.yml").write_bytes(text.encode("utf-16-be"))
    monkeypatch.setenv("CORE_HF_OVERRIDES", '{"b": 2}')
    settings = parse("--config", path, "--kernel", "linear=cpu")
    assert (settings.hf_overrides, settings.kernel) == ({"b": 2}, {"linear": "cpu"})
    assert settings.chat_template == "é\n"


def test_a_file_means_what_it_says(tmp_path, monkeypatch, capsys):
    lines = ["served-model-name: 1.10", "no-enable-prefix-caching: true", "max-model-len: -1"]
    (tmp_path / "a.yml").write_text("\n".join([*lines, "gpu-memory-utilization: 0.5"]))
    monkeypatch.setenv("CORE_MAX_MODLE_LEN", "5")
    settings = parse("--config", tmp_path / "a.yml")
    assert (settings.served_model_name, settings.enable_prefix_caching) == (["1.10"], False)
    assert (settings.max_model_len, settings.gpu_memory_utilization) == (None, 0.5)
    assert "Did you mean CORE_MAX_MODEL_LEN" in capsys.readouterr().err


PLUGIN = """
from pathlib import Path
from typing import Literal
from pydantic import Field, SecretStr
from core.plugins import SettingsEntry, hookimpl
from core.settings import PluginSettings

class Acme(PluginSettings):
    acme_tile: int = Field(default=8, gt=0)
    '''Rows in a tile.'''
    acme_fast: bool = True
    acme_folder: Path | None = None
    acme_bits: Literal[4, 8] = 8
    acme_key: SecretStr | None = None

@hookimpl
def core_settings():
    yield SettingsEntry("acme:Acme")
"""


@pytest.fixture
def acme(install_plugin):
    install_plugin("acme", PLUGIN)
    yield import_module("acme").Acme
    del sys.modules["acme"]


def test_a_plugins_setting_is_a_flag_a_variable_a_key_and_a_keyword(acme, tmp_path, monkeypatch):
    (path := tmp_path / "a.yml").write_text("acme-tile: 1\nno-acme-fast: true\nacme_folder: file")
    monkeypatch.setenv("CORE_ACME_TILE", "2")
    monkeypatch.setenv("CORE_ACME_FOLDER", "variable")
    settings = parse("--config", path, "--acme_tile", 3, "--acme-bits", 8)
    expected = acme(acme_tile=3, acme_fast=False, acme_folder="variable")
    assert acme.of(settings) == expected
    assert acme.of(configure(acme_tile=3, acme_fast=False)[0]) == expected
    parse("--config", path, command="doctor")  # which passes over them

    # As `core serve` hands them to AsyncLLM, and that to a rank with an environment of its own.
    handed, _ = configure(**settings.model_dump(include=set(EngineSettings.model_fields)))
    monkeypatch.setenv("CORE_ACME_FOLDER", "elsewhere")
    monkeypatch.setenv("CORE_ACME_BITS", "4")
    assert acme.of(EngineSettings.model_validate_json(handed.model_dump_json())) == expected


def test_a_plugins_settings_are_shown_and_checked(acme, capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    shown = capsys.readouterr().out.partition("options of the plugin acme (acme 1.0):")[2]
    assert "Rows in a tile. Default: 8." in shown
    for argv, message in [
        ("--acme-tile=0", "--acme-tile should be greater than 0"),
        ("--acme-tiles=1", "Did you mean --acme-tile"),
        ('--plugin-settings={"acme_til": 1}', "Did you mean acme_tile"),
        ("--acme-key=x", r"acme 1.0.*acme_key changes on its way"),
    ]:
        with pytest.raises(StartupError, match=message):
            parse(argv)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("CORE_PORT", "eighty")
    with pytest.raises(StartupError, match="CORE_PORT should be a valid integer"):
        parse()


def test_errors_reach_the_terminal_as_text(capsys):
    assert main(["serve", "--\x1b[2J"]) == 1
    assert "\x1b" not in capsys.readouterr().err


def test_every_setting_has_help():
    assert all(field.description for field in ServeSettings.model_fields.values())


@pytest.mark.parametrize("argv", [["--help"], ["serve", "--help"], ["plugins"]])
def test_no_torch_is_imported(argv):
    command = [sys.executable, "-X", "importtime", "-m", "core", *argv]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pluggy" in imported
    assert not imported & {"torch", "transformers"}
    assert "serve" in result.stdout


def test_settings_that_moved_to_a_plugin_still_act_as_fields(monkeypatch):
    assert EngineSettings(quant_exp_bits="3").quant_exp_bits == 3
    with pytest.raises(StartupError, match="--quant-exp-bits should be greater"):
        EngineSettings.create(quant_exp_bits=0)
    monkeypatch.setenv("CORE_DEEPSPEED_FP_BITS", "6")
    assert EngineSettings().deepspeed_fp_bits == 6
