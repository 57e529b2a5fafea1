"""What a checked call shows about all calls like it, written down for `core/py_repeats.c`.

The core walks a value's leaves in the order of its containers, and numbers them so.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from collective.calls.plans import PlanCache, reshaped, shapeless_digest
from collective.devices.cpu import CPU
from collective.program import TEMPORARY, Program
from collective.requests.reduction import Reduction
from collective.requests.request import Request, Signature
from collective.transport.executor import Plan
from collective.values.plain import pack_key
from collective.values.staging import Staging
from collective.values.tree import ARRAY, flatten

# All sizes up to this are one class, and from there on each power of two has its own.
_LEAST_CLASS = 1 << 8


class Recipe(NamedTuple):
    """The core reads these fields by their places.

    Attributes:
        inputs: The leaves of `x` in the order of the input buffer.
        outputs: The leaves of the result in the order of the output buffer.
        results: The kind, the format and the shape of each leaf of a result that has no `out`.
        model: That result's containers, with None for each leaf.
        elements: If it is not 0, the plan is for this many, and serves fewer too. Its digest is
            then `digest` with the call's shape.
    """

    plan: Plan
    method: str
    inputs: bytes = b""
    outputs: bytes = b""
    results: tuple[tuple[int, int, tuple[int, ...]], ...] = ()
    model: Any = None
    shift: int | None = None
    nbytes: int = 0
    receives: bool = False
    digest: int = 0
    elements: int = 0


def recipe_of(
    request: Request, args: tuple[Any, ...], plan: Plan, staging: Staging
) -> Recipe | None:
    """Return the recipe of a staged call, unless its values are of a kind that has none."""
    if not args:
        return Recipe(plan, request.call)
    if staging.before:
        return None
    values = [*filter(None, [request.value]), *request.results]
    nested = any(value.layout.structure != ARRAY for value in values)
    x, out = args[0], args[-1]
    # Only an `out` says what the arrays of a list by rank are to be.
    is_by_rank = request.listed or (nested and not request.elementwise)
    if any(value.blob or value.layout.ties for value in values) or (is_by_rank and out is None):
        return None
    result = request.result() if out is None else out
    inputs = _order(x) if staging.inputs else []
    outputs = _order(result) if request.results else []
    if nested and isinstance(request, Reduction):
        formats = [_spec(leaf)[1] for _, leaf in _leaves(x)]
        buckets = sorted(range(len(inputs)), key=lambda place: formats[inputs[place]])
        inputs, outputs = ([order[i] for i in buckets if order] for order in (inputs, outputs))
    is_new = out is None and bool(request.results)
    return Recipe(
        plan,
        request.call,
        bytes(inputs),
        bytes(outputs),
        tuple(_spec(leaf) for _, leaf in _leaves(result)) if is_new else (),
        _model(result) if is_new else None,
        request.shift(),
        request.nbytes,
        bool(request.results),
    )


def widened(
    recipe: Recipe, request: Request, signature: Signature, plans: PlanCache
) -> Recipe | None:
    """Return the recipe for this array's whole size class, if its plans differ only in size.

    The planner's choices change at thresholds, so what holds at both ends of a class holds between.
    """
    if not request.elementwise:
        return None
    elements = (request.value or request.results[0]).arrays[0].size
    most = max(_LEAST_CLASS, 1 << (elements - 1).bit_length())
    fewest = 1 if most == _LEAST_CLASS else most // 2 + 1
    least, _ = plans.for_local_ranks(request, reshaped(signature, (fewest,)))
    program, plan = plans.for_local_ranks(request, reshaped(signature, (most,)))
    if (scaled := _per_element(program, most)) is None or scaled != _per_element(least, fewest):
        return None
    return recipe._replace(plan=plan, digest=shapeless_digest(request, signature), elements=most)


def _per_element(program: Program, elements: int) -> object:
    """Return the program with its counts divided, or None unless each takes whole buffers."""
    steps = program.instructions
    places = [place for each in steps for place in each.sources + each.targets]
    if any(each.count % elements for each in steps):
        return None
    if any(place.offset for place in places if place.buffer != TEMPORARY):
        return None
    return program.window, [each._replace(count=each.count // elements) for each in steps]


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each leaf with a path that sorts as `tree.flatten` orders them."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, pack_key(key)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _order(value: Any) -> list[int]:
    paths = [path for path, _ in _leaves(value)]
    return sorted(range(len(paths)), key=paths.__getitem__)


def _spec(leaf: Any) -> tuple[Any, Any, tuple[int, ...]]:
    value = flatten(leaf, CPU, "x")
    return value.tree_spec.kinds[0], *value.layout.arrays[0]


def _model(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _model(item) for key, item in value.items()}
    return type(value)(map(_model, value)) if isinstance(value, list | tuple) else None
