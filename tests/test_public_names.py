"""Every name that a release made public still exists. Names may be added freely, but none may go.

Each `public_names_VERSION.json` has the names that its release added. It was made by running the collectors below on
that release, and keeping what its manual names. Never edit one to make a test pass.
"""

import dataclasses
import importlib
import inspect
import json
import re
from pathlib import Path
from typing import get_args, get_origin, get_type_hints

import pytest
import typer
from fastapi.routing import iter_route_contexts

from forgeway import cli
from forgeway.settings import Settings
from tests.support.in_process import gateway_here
from tests.support.scripted_engine import ScriptedEngine
from tests.support.stack import rows

RELEASES = [json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("public_names_*.json"))]


def released_names(kind):
    return [name for release in RELEASES for name in release[kind]]


def released_by_path(kind):
    return [pytest.param(path, value, id=path) for release in RELEASES for path, value in release[kind].items()]


def missing(kind, current):
    return sorted(set(released_names(kind)) - set(current))


def python_object(path):
    """Finds `module:Name.attribute`. The steps `return` and `item` lead to a result's type and to a list's items."""
    module, _, steps = path.partition(":")
    found = importlib.import_module(module)
    for step in steps.split("."):
        if step == "return":
            found = get_type_hints(found)["return"]
        elif step == "item":
            [found] = get_args(found)
        else:
            found = getattr(found, step)
    return found


def fields_of(path):
    found = python_object(path)
    return [field.name for field in dataclasses.fields(get_origin(found) or found)]


def parameters_of(path):
    function = python_object(path)
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    return {
        "positional": [one.name for one in named if one.kind == one.POSITIONAL_OR_KEYWORD],
        "keywords": [one.name for one in named],
        "required": [one.name for one in named if one.default is one.empty],
        "async": inspect.iscoroutinefunction(function),
    }


def command_names(parser, words):
    """Each command, with its positional arguments, its flags, their choices and their environment variables."""
    yield words
    arguments = [one for one in parser.params if one.param_type_name == "argument"]
    yield from (f"{words} argument {position}" for position in range(1, len(arguments) + 1))
    for option in parser.params:
        if option not in arguments:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{words} {flag}"
                yield from (f"{words} {flag} {choice}" for choice in option.type_descriptor.choices or ())
            if option.envvar:
                yield f"{words} ${option.envvar}"
    for word, subcommand in getattr(parser, "commands", {}).items():
        yield from command_names(subcommand, f"{words} {word}")


def setting_names(schema, definitions, key=""):
    """Each dotted key of a JSON schema, and each value of a setting that has a fixed choice."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{key} = {choice}" for choice in schema.get("enum", ()))
    for alternative in schema.get("anyOf", ()):
        yield from setting_names(alternative, definitions, key)
    if isinstance(schema.get("additionalProperties"), dict):
        yield from setting_names(schema["additionalProperties"], definitions, f"{key}.NAME")
    for name, child in schema.get("properties", {}).items():
        child_key = f"{key}.{name}".removeprefix(".")
        yield child_key
        yield from setting_names(child, definitions, child_key)


def route_names(app):
    """Each route, and the fields of its request's body and query."""

    def without_parameter_names(path):
        return re.sub(r"\{[^}]*\}", "{}", path)

    for route in iter_route_contexts(app.routes):
        # The agents' routes take any method, and refuse the wrong ones themselves.
        for method in route.methods or ("GET", "POST"):
            yield f"{method} {without_parameter_names(route.path)}"
    openapi = app.openapi()
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {without_parameter_names(path)}"
            yield from (f"{route} ?{one['name']}" for one in operation.get("parameters", ()) if one["in"] == "query")
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from (f"{route} {name}" for name in setting_names(schema, openapi["components"]["schemas"]))


def sql_names(settings):
    """The columns of the tables and views, and the functions, each with its type."""
    found = rows(
        settings,
        """
        SELECT format('%s.%s %s', table_name, column_name, udt_name) AS name
        FROM information_schema.columns WHERE table_schema = current_schema()
        UNION ALL
        SELECT format('%s(%s) %s', proname, pg_get_function_arguments(oid), pg_get_function_result(oid))
        FROM pg_proc WHERE pronamespace = current_schema()::regnamespace
        """,
    )
    return [row["name"] for row in found]


@pytest.mark.parametrize(("path", "released"), released_by_path("callables"))
def test_a_call_that_worked_in_python_still_fits_the_signature(path, released):
    current = parameters_of(path)
    assert current["positional"][: len(released["positional"])] == released["positional"]
    assert set(current["keywords"]) >= set(released["keywords"])
    assert set(current["required"]) <= set(released["required"])
    assert current["async"] == released["async"]


@pytest.mark.parametrize(("path", "released"), released_by_path("fields"))
def test_a_python_result_keeps_its_fields(path, released):
    assert set(fields_of(path)) >= set(released)


def test_a_refusal_is_still_a_forgeway_error_with_a_status():
    error = python_object("forgeway:ControlError")("refused", 409)
    assert isinstance(error, python_object("forgeway:ForgewayError")) and error.status == 409


def test_no_command_or_flag_is_gone():
    parsers = {name: typer.main.get_command(cli.load_command(name)) for name in cli._COMMANDS}
    assert missing("commands", [one for name in parsers for one in command_names(parsers[name], name)]) == []


def test_no_setting_is_gone():
    schema = Settings.model_json_schema()
    assert missing("settings", setting_names(schema, schema["$defs"])) == []


@pytest.mark.parametrize("check", released_names("checks"))
def test_no_built_in_check_is_gone(check):
    assert Settings(reward={"checks": {check: 1}}).reward.all_checks == [check]


async def test_no_route_or_sql_name_is_gone(new_settings):
    with ScriptedEngine() as engine:
        settings = new_settings({"engine.urls": [engine.url]})
        async with gateway_here(settings) as http:
            assert missing("routes", route_names(http.app)) == []
    assert missing("sql", sql_names(settings)) == []
