"""The public docstrings are the manual that an editor shows, so each must be complete."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import collective
from collective import train
from collective.store import Store
from collective.train.elastic import ElasticStep
from collective.train.step import Step

PACKAGE = Path(collective.__file__).parent
# Only asyncio calls these, in order to run a Work as a task.
COROUTINE_PROTOCOL = {"Work.send", "Work.throw", "Work.close"}
# The runtime makes these, so their constructors' arguments are no business of a user's.
MADE_BY_THE_RUNTIME = {"Client", "Coordinator", "ElasticStep", "Step", "Store", "Work"}
MADE_BY_THE_RUNTIME |= {"Guest", "Queue", "Topic", "Update"}
# A user catches an error and never makes one. Their base class shows how, for all of them.
ERRORS = {kind.__name__ for kind in collective.CollectiveError.__subclasses__()}

Function = ast.FunctionDef | ast.AsyncFunctionDef


def parsed(path):
    return ast.parse(Path(path).read_text())


def definition(module, name):
    """Of several overloads, the last is the implementation. An imported name is followed."""
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return definition(parsed(PACKAGE.parent / f"{node.module.replace('.', '/')}.py"), name)
    return [node for node in module.body if getattr(node, "name", None) == name][-1]


def exported(module):
    assignments = [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    (names,) = (node.value for node in assignments if ast.unparse(node).startswith("__all__"))
    return ast.literal_eval(names)


def public():
    """Yield each public name with its definition. Ray and torch are read, and not imported."""
    things = [getattr(package, name) for package in (collective, train) for name in package.__all__]
    found = [
        (thing.__name__, definition(parsed(inspect.getfile(thing)), thing.__name__))
        for thing in [*things, Store, Step, ElasticStep]
        if not inspect.ismodule(thing)
    ]
    for name, path in {"ray": "ray.py", "torch": "torch/__init__.py"}.items():
        module = parsed(PACKAGE / path)
        found += [(f"{name}.{n}", definition(module, n)) for n in exported(module)]
    for name, node in found:
        yield name, node
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, Function) and not member.name.startswith("_"):
                yield f"{name}.{member.name}", member


PUBLIC = {name: node for name, node in public() if name not in COROUTINE_PROTOCOL}


def arguments(node):
    if isinstance(node, ast.ClassDef):
        constructors = [each for each in node.body if getattr(each, "name", None) == "__init__"]
        fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
        return arguments(constructors[-1]) if constructors else fields
    found = ast.walk(node.args) if isinstance(node, Function) else ()
    return [each.arg for each in found if isinstance(each, ast.arg) and each.arg != "self"]


def is_waited_for(node):
    returns = getattr(node, "returns", None)
    gives_work = returns and re.match(r"'?Work\[", ast.unparse(returns))
    return bool(gives_work) or isinstance(node, ast.AsyncFunctionDef)


def entries(text, heading):
    """The names that a section of a docstring explains."""
    section = re.search(rf"^{heading}:\n((?: .*\n?)+)", text, re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


def is_code(paragraph):
    """Prose does not parse, and a section parses at most as annotations, which do nothing."""
    try:
        tree = ast.parse(textwrap.dedent(paragraph))
    except SyntaxError:
        return False
    return any(isinstance(node, ast.Call | ast.Attribute) for node in ast.walk(tree))


def names(wanted):
    return [name for name, node in PUBLIC.items() if wanted(name, node)]


def docstring(name):
    return ast.get_docstring(PUBLIC[name]) or ""


def test_the_search_finds_every_sort_of_public_name():
    sorts = {"run", "Config", "Client.stats", "Store.get", "Step.finish"}
    assert sorts | {"ray.connect", "torch.client"} <= set(PUBLIC)
    assert all(is_waited_for(PUBLIC[name]) for name in ("Client.split", "sync_state"))


def test_every_public_name_has_a_docstring():
    assert names(lambda name, _: not docstring(name)) == []


def test_every_docstring_has_an_example():
    def lacks(name, _):
        return name not in ERRORS and not any(map(is_code, docstring(name).split("\n\n")[1:]))

    assert names(lacks) == []


def test_a_docstring_explains_each_argument_and_no_other():
    def differs(name, node):
        exempt = name in MADE_BY_THE_RUNTIME or name == "CollectiveError"
        return not exempt and sorted(entries(docstring(name), "Args")) != sorted(arguments(node))

    assert names(differs) == []


@pytest.mark.parametrize(
    "says",
    [
        pytest.param(lambda text: entries(text, "Raises"), id="what it raises"),
        pytest.param(lambda text: "cancel" in text.lower(), id="what cancelling leaves"),
    ],
)
def test_a_call_that_is_waited_for_says(says):
    assert names(lambda name, node: is_waited_for(node) and not says(docstring(name))) == []
