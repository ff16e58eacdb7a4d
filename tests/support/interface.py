"""What Core offers outside Python, as sets of one-line facts that are found by running it.

A later release keeps an earlier one's interface if it has every one of its facts.
"""

import argparse
import json
from contextlib import suppress
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from core.cli import main
from core.plugins import Registry


def command_facts():
    """Every command's flags, what each flag takes, and the defaults."""
    registry, facts = Registry.discover(), set()
    for name, command in {"": None, **registry.commands}.items():
        prefix = f"core {name}".strip()
        for action in _parser(name)._actions:
            for spelling in action.option_strings or [f"(positional {action.metavar})"]:
                if action.help != argparse.SUPPRESS or action.option_strings:
                    facts |= {f"{prefix} {spelling} {each}".strip() for each in _takes(action)}
        fields = registry.load(command.settings).model_fields if command else {}
        for key, field in fields.items():
            if not (field.is_required() or field.default_factory or field.default is None):
                facts.add(f"{prefix} has the default {key} = {json.dumps(field.default)}")
    return facts


def _parser(command):
    """The parser whose help `core COMMAND --help` would print."""
    patch = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with patch as print_help, suppress(SystemExit):
        main([*command.split(), "--help"])
    return print_help.call_args.args[0]


def _takes(action):
    if action.nargs == 0:
        return [""]
    if "|" in str(action.metavar):
        return action.metavar.split("|")
    return ["VALUE", "VALUE VALUE"] if action.nargs in ("+", "*") else ["VALUE"]


def registry_facts():
    """The names that settings and checkpoints may give."""
    registry = Registry.discover()
    formats = registry.quant_formats.values()
    names = {
        "platform": registry.platforms,
        "architecture": registry.models,
        "quant_method": [each.name for each in formats if each.reads],
        "quantization": [each.name for each in formats if each.makes],
        "parser": [each.name for each in registry.output_parsers],
        "target": [name for each in registry.platforms.values() for name in each.targets],
        "gpu": [name for each in registry.platforms.values() for name in each.devices],
    }
    return {f"{kind} {name}" for kind, found in names.items() for name in found}


def server_facts(url):
    """A running server's routes with their requests' fields, and its metrics with their labels."""
    with httpx.Client(base_url=url, timeout=120) as http:
        schema, facts = http.get("/openapi.json").json(), set()
        for path, methods in schema["paths"].items():
            for method, operation in methods.items():
                route = f"{method.upper()} {path}"
                facts |= {route, *(f"{route} takes {f}" for f in _body_fields(operation, schema))}
            if http.head(path).is_success:  # which the schema leaves out
                facts.add(f"HEAD {path}")
        http.post("/v1/completions", json={"prompt": [3], "max_tokens": 2}).raise_for_status()
        for family in text_string_to_metric_families(http.get("/metrics").text):
            for sample in family.samples:
                metric = f"{family.type} {sample.name}"
                facts |= {metric, *(f"{metric} has the label {each}" for each in sample.labels)}
    return facts


def _body_fields(operation, schema):
    if "requestBody" not in operation:
        return []
    reference = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"]
    return schema["components"]["schemas"][reference.rpartition("/")[2]]["properties"]


def settings_of(*argv):
    """The settings with which `core serve ARGV` would start."""
    with mock.patch(Registry.discover().commands["serve"].load.replace(":", ".")) as run:
        run.return_value = 0
        assert main(["serve", *map(str, argv)]) == 0
    return run.call_args.args[0]
