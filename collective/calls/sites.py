"""Where in the user's program a call was made."""

import os
import sys
from types import CodeType

from collective.caches import memoized
from collective.signals import reraise_from_handler

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PLUGIN = os.path.join(os.path.dirname(_PACKAGE[:-1]), "_collective_torch.py")
_TORCH = f"-packages{os.sep}torch{os.sep}"
_DECORATORS = tuple(f"{os.sep}{name}.py" for name in ("typing_extensions", "warnings"))

# A site is an offset into a function's code. Finding its line is left until an error needs it.
Site = tuple[CodeType, int]


@memoized
def is_library(filename: str) -> bool:
    return (
        filename.startswith((_PACKAGE, _PLUGIN))
        or _TORCH in filename
        or filename.endswith(_DECORATORS)
    )


def call_site(depth: int) -> Site:
    """Return the innermost frame of the user's. `depth` frames above the caller are ours."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError as error:
        reraise_from_handler(error)
        # No Python code made the call, as when it is a thread's target.
        frame = sys._getframe(1)
    while is_library((code := frame.f_code).co_filename) and frame.f_back:
        frame = frame.f_back
    return code, frame.f_lasti


def file_and_line(site: Site) -> str:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{os.path.basename(code.co_filename)}:{next(lines, None) or code.co_firstlineno}"
