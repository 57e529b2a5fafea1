"""Compares the ranks' descriptions of a call, and says how they differ."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from collective.errors import MismatchError, name_all, printable
from collective.requests.request import Description, Request, Signature
from collective.values.tree import Layout
from collective.values.wording import contrast, layout_text

_MAX_LINES = 16


@dataclass(eq=False)
class Mismatch(Exception):
    """The ranks' calls do not fit together. There is a line for each rank; `ranks` are at fault."""

    problem: str
    lines: Sequence[str]
    ranks: Sequence[int]
    advice: str

    def error(self, label: str, descriptions: Sequence[Description]) -> MismatchError:
        sides: dict[tuple[str, str], list[int]] = {}
        for rank, (line, description) in enumerate(zip(self.lines, descriptions, strict=True)):
            sides.setdefault((printable(line), printable(description.site)), []).append(rank)
        rows = [(name_all(ranks), line, site) for (line, site), ranks in sides.items()]
        widths = [max(len(row[column]) for row in rows[:_MAX_LINES]) for column in (0, 1)]
        table = [f"  {who:{widths[0]}}  {line:{widths[1]}}  at {site}" for who, line, site in rows]
        if len(table) > _MAX_LINES:
            table[_MAX_LINES:] = [f"  and {len(table) - _MAX_LINES} more"]
        head, foot = f"{label}: {printable(self.problem)}", f"No buffer was changed. {self.advice}"
        return MismatchError("\n".join([head, *table, foot]), self.ranks)


def resolve(kind: type[Request] | None, descriptions: Sequence[Description]) -> Signature:
    """Return the signature, or raise Mismatch. `kind` is None if this node's call was refused."""
    refused = [rank for rank, each in enumerate(descriptions) if each.error is not None]
    lines = [_line(each) for each in descriptions]
    if refused or kind is None:
        problem = f"{name_all(refused)} passed invalid arguments"
        raise Mismatch(problem, lines, refused, "Mend that call; the ranks are still in step.")
    if len({each.call for each in descriptions}) > 1:
        lines = [f"{each.call} {line}" for each, line in zip(descriptions, lines, strict=True)]
        outsiders = _outsiders([(each.call, each.terms) for each in descriptions])
        advice = "Make the same calls in the same order on every rank, or give them names."
        raise Mismatch("the ranks disagree on the collective", lines, outsiders, advice)
    return kind.resolve(descriptions)


def agree(descriptions: Sequence[Description], layouts: Sequence[Layout] | None = None) -> None:
    """Raise unless the terms are equal, and the `layouts` too, plain data apart."""
    terms = [each.terms for each in descriptions]
    shapes = [layout[:2] for layout in layouts or ()]
    outsiders = _outsiders(list(zip_longest(terms, shapes)))
    if not outsiders:
        return
    differing = [side[0][0] for side in zip(*terms, strict=True) if len(set(side)) > 1]
    lines, where = [_line(each) for each in descriptions], ""
    if layouts and len(set(shapes)) > 1:
        distinct = list(dict.fromkeys(layouts))
        what, path, found = contrast(distinct)
        differing.append(what)
        where = f" at {path}" if path else ""
        texts = dict(zip(distinct, found, strict=True))
        lines = [_line(d, texts[layout]) for d, layout in zip(descriptions, layouts, strict=True)]
    what = " and ".join(differing)
    raise _disagreement(what, where, lines, outsiders)


def agree_on(descriptions: Sequence[Description], what: str, claims: Sequence[str]) -> None:
    """Raise unless the ranks' `claims` about `what` are equal."""
    if outsiders := _outsiders(claims):
        raise _disagreement(what, "", claims, outsiders)


def _disagreement(what: str, where: str, lines: Sequence[str], ranks: Sequence[int]) -> Mismatch:
    advice = f"Pass the same {what} on every rank."
    return Mismatch(f"the ranks disagree on {what}{where}", lines, ranks, advice)


def fit_outs(descriptions: Sequence[Description], results: Sequence[Sequence[Layout]]) -> None:
    """Raise unless each rank's `out`, if it passed one, fits the values that it is to receive."""
    lines, ranks = [_line(each) for each in descriptions], []
    for rank, (description, needed) in enumerate(zip(descriptions, results, strict=True)):
        outs = description.expected or ()
        for index, (out, result) in enumerate(zip(outs, needed, strict=False)):
            if out[:2] != result[:2]:
                _, path, (found, wanted) = contrast([out, result])
                part = f"[{index}]" if len(needed) > 1 else ""
                lines[rank] = f"out{part}{path} is {found}, but it would receive {wanted}"
                ranks.append(rank)
                break
    if ranks:
        advice = "Pass an out of the shape and dtype that is sent, or none."
        raise Mismatch("an out does not fit what is sent", lines, ranks, advice)


def _outsiders(claims: Sequence[Hashable]) -> list[int]:
    """Return the ranks outside the largest side or, on a tie, outside the lowest rank's."""
    sides: dict[Hashable, list[int]] = {}
    for rank, claim in enumerate(claims):
        sides.setdefault(claim, []).append(rank)
    largest = max(sides, key=lambda claim: len(sides[claim]))
    return [rank for rank, claim in enumerate(claims) if claim != largest]


def _line(description: Description, value: str | None = None) -> str:
    if description.error is not None:
        return f"refused: {description.error}"
    words = [value or (layout_text(description.given) if description.given else "")]
    for name, term in description.terms:
        if name == "op":
            words.append(term)
        elif name == "root" or term:
            words.append(name if term is True else f"{name}={term}")
    return " ".join(filter(None, words))


def givens(descriptions: Sequence[Description]) -> list[Layout]:
    """Return the layouts of a call to which every rank gives a value."""
    return [each.given for each in descriptions if each.given is not None]
