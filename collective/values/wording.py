"""Words for layouts, and for how they differ."""

from collections.abc import Sequence

from collective.formats import numpy_dtype
from collective.values.tree import ARRAY, PLAIN, SEQUENCE, ArraySpec, Layout, paths


def spec_text(spec: ArraySpec) -> str:
    return f"{numpy_dtype(spec[0])}[{','.join(map(str, spec[1]))}]"


def layout_text(layout: Layout) -> str:
    if layout.structure == ARRAY:
        return spec_text(layout.arrays[0])
    if layout.structure == PLAIN:
        return "plain data"
    kind, children = layout.structure[:2]
    return f"a {'list' if kind == SEQUENCE else 'dict'} of {len(children)}"


def _leaves(layout: Layout) -> dict[str, str]:
    specs = iter(layout.arrays)
    return {
        path: spec_text(next(specs)) if leaf == ARRAY else layout_text(Layout(leaf, ()))
        for path, leaf in paths(layout.structure)
    }


def contrast(layouts: Sequence[Layout]) -> tuple[str, str, list[str]]:
    """Return what the layouts differ in, at which subscripts first, and what each has there."""
    leaves = [_leaves(layout) for layout in layouts]
    for path in dict.fromkeys(path for each in leaves for path in each):
        found = [each.get(path, "missing") for each in leaves]
        if len(set(found)) == 1:
            continue
        if all("[" in text for text in found):
            dtypes = {text.partition("[")[0] for text in found}
            return "dtype" if len(dtypes) > 1 else "shape", path, found
        if not any("" in each for each in leaves):
            return "structure", path, found
        break
    return "structure", "", [layout_text(layout) for layout in layouts]
