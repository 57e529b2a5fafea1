"""Keeps `torch.compile` out of the backend, as it keeps out of Gloo's C++.

It would trace every Python frame below a compiled function, even one that DDP's C++ calls, and fail
on a group's attributes. `torch.compiler.disable` would import the compiler, and slow every call.
"""

from types import CodeType, FunctionType
from typing import Any

import torch


def hide(*entries: object) -> None:
    """Have the compiler skip these functions, these classes' methods, and all that they call."""
    for entry in entries:
        for member in vars(entry).values() if isinstance(entry, type) else [entry]:
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType):
                _skip(function.__code__)
                # Nor may it be inlined into a caller that is being traced.
                vars(function)["_torchdynamo_disable"] = True


def _skip(code: CodeType) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _skip(inner)
