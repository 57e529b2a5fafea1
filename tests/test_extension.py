"""What is built on the runtime uses none of its private names.

Which modules it may import is a contract in pyproject.toml, which `make lint` checks.
"""

import ast
import functools
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "collective"
PARTS = {name: sorted((PACKAGE / name).glob("*.py")) for name in ("train", "torch", "cli")}
PARTS["ray"] = [PACKAGE / "ray.py"]


@functools.cache
def names_in(path):
    """The syntax nodes of a file that import, define or use a name."""
    kinds = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.Attribute
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def nodes(paths):
    return [node for path in paths for node in names_in(path)]


def private_names(paths):
    """The underscore attributes and methods that these files define."""
    found = nodes(paths)
    names = {node.name for node in found if isinstance(node, ast.FunctionDef)}
    names |= {n.attr for n in found if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("part", PARTS)
def test_it_imports_no_private_name(part):
    imported = []
    for node in nodes(PARTS[part]):
        if isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
    ours = [name.split(".") for name in imported if name.partition(".")[0] == "collective"]
    assert ours and [path for path in ours if path[-1][0] == "_"] == []


@pytest.mark.parametrize("part", PARTS)
def test_it_touches_no_private_attribute_of_the_runtime(part):
    runtime = set(PACKAGE.rglob("*.py")).difference(*PARTS.values())
    hidden = private_names(runtime) - private_names(PARTS[part])
    assert {
        node.attr for node in nodes(PARTS[part]) if type(node) is ast.Attribute
    } & hidden == set()


def test_importing_it_loads_no_heavy_library():
    code = (
        "import sys, collective.extension\n"
        "assert not {'cupy', 'torch', 'ray', 'ml_dtypes', 'typer', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, check=True, timeout=60)
