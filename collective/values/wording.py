"""Words for layouts, and for how they differ."""

from collections.abc import Iterator, Sequence

from collective.errors import printable
from collective.formats import dtype_name
from collective.values.layout import (
    ARRAY,
    PACKED,
    PLAIN,
    RECORD,
    SEQUENCE,
    ArraySpec,
    Layout,
    Structure,
    paths,
    steps,
)


def spec_text(spec: ArraySpec) -> str:
    return f"{dtype_name(spec[0])}[{','.join(map(str, spec[1]))}]"


def layout_text(layout: Layout) -> str:
    if layout.structure == ARRAY:
        return spec_text(layout.arrays[0])
    if layout.structure == PLAIN:
        return "plain data"
    if layout.structure == PACKED:
        return f"a list of {layout.arrays[0][1][0]}"
    kind, children = layout.structure[:2]
    if kind == RECORD:
        name, fields = layout.structure[2]
        return printable(f"a {name}({', '.join(fields)})", 500)
    return f"a {'list' if kind == SEQUENCE else 'dict'} of {len(children)}"


class _Leaves:
    """The words for each leaf of a layout, by its subscripts.

    A packed list's items are leaves like any others, but there may be millions. So `texts` has the
    words for all of them under the list's own subscripts, and `lengths` has their number.
    """

    def __init__(self, layout: Layout) -> None:
        self.texts: dict[str, str] = {}
        self.lengths: dict[str, int] = {}
        specs = iter(layout.arrays)
        for path, leaf in paths(layout.structure):
            if leaf == PACKED:
                format, (self.lengths[path],) = next(specs)
                self.texts[path] = spec_text((format, ()))
            elif leaf == ARRAY:
                self.texts[path] = spec_text(next(specs))
            else:
                self.texts[path] = layout_text(Layout(leaf, ()))

    def at(self, path: str) -> str:
        if path in self.texts and path not in self.lengths:
            return self.texts[path]
        prefix, _, last = path.rpartition("[")
        index = last.removesuffix("]")
        inside = index.isdecimal() and int(index) < self.lengths.get(prefix, 0)
        return self.texts[prefix] if inside else "missing"


def _suspects(leaves: Sequence[_Leaves]) -> Iterator[str]:
    """Yield the leaves' subscripts, except for the items that all have alike in a packed list."""
    for each in leaves:
        for path, text in each.texts.items():
            if path not in each.lengths:
                yield path
                continue
            alike = [o.lengths.get(path, 0) if o.texts.get(path) == text else 0 for o in leaves]
            yield from (f"{path}[{index}]" for index in range(min(alike), each.lengths[path]))


def _other_record(structures: Sequence[Structure], path: str = "") -> tuple[str, list[str]] | None:
    """Find the first place at which some have a dataclass, and not all have the same one."""
    if any(isinstance(each, int) for each in structures):
        return None
    mentions = {each[2] if each[0] == RECORD else None for each in structures}
    if len(mentions) > 1:
        return path, [layout_text(Layout(each, ())) for each in structures]
    children = [dict(steps(each)) for each in structures]
    for step in children[0]:
        if all(step in each for each in children) and (
            found := _other_record([each[step] for each in children], path + step)
        ):
            return found
    return None


def contrast(layouts: Sequence[Layout]) -> tuple[str, str, list[str]]:
    """Return what the layouts differ in, at which subscripts first, and what each has there."""
    if record := _other_record([layout.structure for layout in layouts]):
        return "structure", *record
    leaves, seen = [_Leaves(layout) for layout in layouts], set[str]()
    for path in _suspects(leaves):
        if path in seen:
            continue
        seen.add(path)
        found = [each.at(path) for each in leaves]
        if len(set(found)) == 1:
            continue
        if all(text.endswith("]") for text in found):
            dtypes = {text.rpartition("[")[0] for text in found}
            return "dtype" if len(dtypes) > 1 else "shape", path, found
        if all(each.at("") == "missing" for each in leaves):
            return "structure", path, found
        break
    return "structure", "", [layout_text(layout) for layout in layouts]
