"""All that release 0.1.0 offered still exists. `released_interface.toml` lists it.

The interface may grow: new names, new options after the old ones, and parameters with defaults.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
import tomllib
from inspect import Parameter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer

import collective
from collective.cli import app
from collective.config import resolve

RELEASED = tomllib.loads(Path(__file__).with_name("released_interface.toml").read_text())
EXTRAS = {"collective.torch": "torch", "collective.ray": "ray"}
POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
NAMED = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY


def each(section):
    return pytest.mark.parametrize(
        ("name", "released"), RELEASED[section].items(), ids=RELEASED[section]
    )


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("COLLECTIVE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def objects():
    """One of each thing that a user is handed, under the name that the data gives it."""
    with collective.connect(environ=False) as coordinator:
        client, params = coordinator.client, {"w": np.zeros(1)}
        reducer = collective.train.GradientReducer(client, params)
        yield SimpleNamespace(
            collective=collective,
            coordinator=coordinator,
            client=client,
            store=client.store,
            stats=client.stats,
            work=client.barrier(),
            error=collective.CollectiveError(),
            reducer=reducer,
            step=reducer.step(sync=False),
            accumulator=collective.train.GradientAccumulator(1),
            rows=collective.train.SparseRows([], []),
            lockstep=collective.train.lockstep(client, []),
        )


def module(name):
    if name in EXTRAS:
        pytest.importorskip(EXTRAS[name], reason=f"needs the {EXTRAS[name]} extra")
    return importlib.import_module(name)


def find(objects, path):
    if (owner := path.rpartition(".")[0]) in EXTRAS:
        module(owner)
    return functools.reduce(getattr, path.split("."), objects)


def breaks(released, function):
    """Return the parameters on which a call that fits the released signature could now fail."""

    def described(signature):
        return {
            (p.name if p.kind in NAMED else "", p.kind, p.kind in POSITIONAL and place): p
            for place, p in enumerate(signature.parameters.values())
        }

    old = described(inspect.signature(eval(f"lambda {released}: None")))
    new = described(inspect.signature(function))
    changed = [p for key, p in old.items() if key not in new or new[key].default != p.default]
    required = [
        p
        for key, p in new.items()
        if key not in old and p.default is p.empty and p.kind in POSITIONAL + NAMED
    ]
    return [p.name for p in changed + required]


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, new=0, *, also=0, c=2, **more: None, []),
        (lambda renamed, b=1, *, c=2: None, ["a", "renamed"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, new: None, ["new"]),
    ],
)
def test_only_additions_with_defaults_keep_a_signature(function, broken):
    assert breaks("a, b=1, *, c=2", function) == broken


@each("modules")
def test_a_module_keeps_its_path_and_its_names(name, released):
    found = module(name)
    offered = getattr(found, "__all__", dir(found))
    assert [each for each in released if each not in offered or not hasattr(found, each)] == []


@each("signatures")
def test_a_function_keeps_its_signature(objects, name, released):
    assert breaks(released, find(objects, name)) == []


@each("attributes")
def test_an_object_keeps_its_attributes(objects, name, released):
    assert [each for each in released if not hasattr(find(objects, name), each)] == []


@each("classes")
def test_an_object_keeps_its_class(objects, name, released):
    assert isinstance(find(objects, name), pkgutil.resolve_name(released))


@each("bases")
def test_a_class_keeps_its_bases(name, released):
    kind = getattr(collective, name)
    assert [base for base in released if not issubclass(kind, pkgutil.resolve_name(base))] == []


def test_a_config_is_frozen_and_keeps_its_fields_in_order_with_their_defaults():
    released = [(name, ast.literal_eval(text)) for name, text in RELEASED["options"].items()]
    fields = dataclasses.fields(collective.Config)
    assert [(field.name, field.default) for field in fields[: len(released)]] == released
    with pytest.raises(dataclasses.FrozenInstanceError):
        collective.Config().devices = 2


@each("variables")
def test_a_variable_sets_its_option(monkeypatch, name, released):
    monkeypatch.setenv(name, str(released))
    others = {} if name == "COLLECTIVE_ADDRESS" else {"address": "localhost:1"}
    others |= {"num_nodes": 2} if name == "COLLECTIVE_NODE_RANK" else {}
    assert getattr(resolve(**others), name.removeprefix("COLLECTIVE_").lower()) == released


def test_the_trace_variable_names_a_directory_for_traces(monkeypatch, tmp_path):
    monkeypatch.setenv("COLLECTIVE_TRACE", str(tmp_path))
    collective.run(lambda client: client.barrier().wait(), environ=False)
    assert list(tmp_path.glob("*.json"))


@each("commands")
def test_a_command_keeps_its_arguments_and_flags(name, released):
    parameters = typer.main.get_command(app).commands[name].params
    arguments = [p for p in parameters if p.param_type_name == "argument"]
    flags = {flag: p for p in parameters if p not in arguments for flag in p.opts}
    shown = [p.metavar if p.required else f"[{p.metavar}]" for p in arguments]
    assert shown[: len(released["arguments"])] == released["arguments"]
    assert sum(p.required for p in parameters) == sum(a[0] != "[" for a in released["arguments"])
    for spellings, default in released.get("flags", {}).items():
        for flag in spellings.split():
            assert repr(flags[flag].default) == default, flag


def test_the_command_runs_as_a_module_and_has_both_help_flags():
    for flag in "-h", "--help":
        command = [sys.executable, "-m", "collective", flag]
        text = subprocess.check_output(command, cwd=Path(collective.__file__).parents[1], text=True)
        assert [name for name in RELEASED["commands"] if name not in text] == []


def test_importing_the_backend_registers_it():
    module("collective.torch")
    assert "collective" in importlib.import_module("torch.distributed").Backend.backend_list
