"""What each release offered and wrote must keep working. See tests/support/snapshot.py."""

import json
import os
import shutil
import sys

import pytest
import torch

from core.plugins.hooks import API_VERSION
from tests.support import api_check, interface, snapshot
from tests.support.packages import pip, run_tests
from tests.support.processes import run_core, serve
from tests.support.releases import BATCH, SERVER_FLAGS, Release, releases

RELEASES = releases()
each_release = pytest.mark.parametrize("release", RELEASES, ids=str)


def each_record(name):
    cases = [
        pytest.param(release, key, record, id=f"{release}-{key}")
        for release in RELEASES
        for key, record in release.json(name).items()
    ]
    return pytest.mark.parametrize(("release", "name", "record"), cases)


def assert_kept(release, topic, facts):
    lost = sorted(release.facts(topic) - facts)
    assert not lost, "\n".join([f"Release {release} had these. Put them back:", *lost])


def test_the_first_release_is_there_and_none_has_been_edited():
    assert str(RELEASES[0]) == "0.1.0"
    for release in RELEASES:
        assert release.checksums() == (release.folder / "SHA256SUMS").read_text().splitlines()


@each_release
def test_the_python_api_is_kept(release):
    breaks = api_check.breaks(release.stubs(), api_check.stubs())
    assert not breaks, "\n".join([f"These changes break code for release {release}:", *breaks])


def test_additions_raise_the_api_version_by_one():
    released = RELEASES[-1].json("release.json")["api_version"]
    added = api_check.additions(RELEASES[-1].stubs(), api_check.stubs())
    allowed = [released + 1] if added else [released, released + 1]
    assert API_VERSION in allowed, f"The last release was API {released}. Added since: {added}"


def test_commands_flags_and_defaults_are_kept():
    facts = interface.command_facts()
    for release in RELEASES:
        assert_kept(release, "commands", facts)


@each_release
def test_platforms_architectures_formats_and_parsers_are_kept(release):
    assert_kept(release, "registry", interface.registry_facts())


def test_routes_and_metrics_are_kept(tmp_path):
    with serve(tmp_path, RELEASES[0].folder / "checkpoints/plain", *SERVER_FLAGS) as server:
        facts = interface.server_facts(server.url)
    for release in RELEASES:
        assert_kept(release, "server", facts)


@each_record("settings.json")
def test_a_settings_file_means_what_it_meant(release, name, record):
    settings = interface.settings_of("--config", release.folder / "settings" / name)
    values = settings.model_dump(mode="json", exclude_unset=True)
    values |= settings.plugin_settings  # a setting may have moved to a plugin
    assert {key: values[key] for key in record} == record
    assert all(hasattr(settings, key) for key in record)


@pytest.fixture
def its_plugins(release, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for folder in release.install_plugins(tmp_path / "site"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    yield
    for module in [name for name in sys.modules if name.startswith("frozen_")]:
        del sys.modules[module]


@each_record("answers.json")
def test_its_checkpoints_and_plugins_give_its_answers(release, name, record, its_plugins, caplog):
    answer = release.answer(record)
    assert answer["tokens"] == record["tokens"]
    torch.testing.assert_close(answer["logprobs"], record["logprobs"], atol=2e-5, rtol=0)
    assert "frozen" not in caplog.text  # no plugin is broken, and no kernel is set aside


@pytest.mark.full
@each_release
@pytest.mark.parametrize("kind", ["model", "quant", "platform"])
def test_its_plugins_install_and_pass_their_own_tests(release, kind, tmp_path):
    project = shutil.copytree(release.folder / f"plugins/frozen_{kind}", tmp_path / "project")
    pip("install", "--target", tmp_path / "site", project)
    assert " passed" in run_tests(project, tmp_path / "site")


@each_release
@pytest.mark.parametrize("torn", [False, pytest.param(True, marks=pytest.mark.full)])
def test_its_batch_results_are_resumed(release, tmp_path, torn):
    written = (release.folder / "batch/results.jsonl").read_bytes()
    (results := tmp_path / "results.jsonl").write_bytes(written[:-40] if torn else written)
    done = run_core(*BATCH, "-o", results, cwd=release.folder)
    assert f"3 answered ({3 - torn} by an earlier run), 1 failed" in done.stderr
    old, new = ([*map(json.loads, each.splitlines())] for each in (written, results.read_bytes()))
    assert (new[0], new[2]) == (old[0], old[2])
    assert new[3]["response"]["body"]["choices"] == old[3]["response"]["body"]["choices"]


@pytest.mark.parametrize(
    "release", [*(each for each in RELEASES if (each.folder / "offload").exists()), "next"], ids=str
)
def test_its_offloaded_pages_do_no_harm_and_make_way(release, tmp_path):
    """Other code may compute other bits, so it need not find them. It must share their folder."""
    if release == "next":
        release = Release(tmp_path / "next")
        shutil.copytree(RELEASES[0].folder / "checkpoints", release.folder / "checkpoints")
        snapshot.write_offloaded_pages(release)
    folder, case = tmp_path / "offload", release.json("offload.json")
    old = {*shutil.copytree(release.folder / "offload", folder).rglob("*.kv")}
    budget = {"kv_offloading_dir_size": int((folder / "pages/usage").read_text()) / 2**30}
    assert len(old) == 4
    assert release.offloading(folder, case["prompt"]).outputs[0].token_ids == case["tokens"]
    release.offloading(folder, case["prompt"][::-1], **budget)
    assert len(new := {*folder.rglob("*.kv")}) == 4
    assert not old & new
