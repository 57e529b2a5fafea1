"""One rank's local parameters under DiLoCo, and arrays of their shapes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from collective.errors import brief
from collective.extension import Array, Term, arrays_for, device_named, flatten, native, wide
from collective.train.arrays import describe, view
from collective.train.parameters import Parameter, read_parameters

# Each parameter has a ready array here, in the dtype in which it is added up.
Table = dict[Parameter, Array]


class Replica:
    """It looks each parameter up when it needs it, so the user may put new arrays in the dict."""

    def __init__(self, device: str, params: Mapping[Any, Any], fragments: int) -> None:
        self._params, self.device = params, device_named(device)
        self.parameters, views = read_parameters(self.device, params, ())
        if fragments > len(self.parameters):
            raise ValueError(f"{len(params)} parameters are too few for {fragments} fragments")
        self.arrays = arrays_for(self.device, views)
        self.fragments = _divide(self.parameters, fragments)
        self.local(self.parameters)

    def local(self, parameters: Iterable[Parameter]) -> dict[Parameter, Array]:
        """Return writable views of the user's arrays, or raise ValueError."""
        views = {}
        for parameter in parameters:
            value, name = self._params.get(parameter.name), f"params[{brief(parameter.name, 200)}]"
            if not hasattr(value, "shape"):
                raise ValueError(f"{name} must be an array, not {brief(value)}")
            flatten(value, self.device, name, writable=True)
            views[parameter] = self.fitting(value, parameter, parameter.dtype, name)
        return views

    def fitting(self, value: Any, parameter: Parameter, dtype: Any, name: str) -> Array:
        array = view(self.device, value)
        if array.shape != parameter.shape or native(array.dtype) != dtype:
            found, wanted = describe(array.dtype, array.shape), describe(dtype, parameter.shape)
            raise ValueError(f"{name} is {found}, but must be {wanted}")
        return array

    def sum(self, parameter: Parameter, terms: Sequence[Term]) -> Array:
        """Return Σ factor · array in a new array."""
        arrays = self.arrays
        total = arrays.empty(parameter.shape, wide(parameter.dtype))
        arrays.blend(total, [(arrays.ready(array), factor) for array, factor in terms])
        return total

    def copy(self) -> Table:
        return {p: self.sum(p, [(x, 1.0)]) for p, x in self.local(self.parameters).items()}

    def move_to(self, targets: Table, keep: float = 0.0) -> None:
        """Set local = keep · local + (1 - keep) · target."""
        arrays = self.arrays
        for parameter, array in self.local(targets).items():
            ready = arrays.ready(array)
            arrays.blend(ready, [(ready, keep), (targets[parameter], 1 - keep)])
            if ready is not array:
                arrays.copy(array, ready)
        # The program's own streams know nothing of this thread's.
        if arrays.on_gpu and (event := self.device.record_event()):
            event.wait()


def _divide(parameters: Sequence[Parameter], count: int) -> list[list[Parameter]]:
    """Return runs of whole parameters, none empty, each near an equal share of what is left."""
    fragments, rest = [], list(parameters)
    for after in reversed(range(1, count)):
        share, length, taken = sum(p.nbytes for p in rest) / (after + 1), 1, rest[0].nbytes
        while len(rest) - length > after and taken + rest[length].nbytes / 2 <= share:
            length, taken = length + 1, taken + rest[length].nbytes
        fragments.append(rest[:length])
        rest = rest[length:]
    return [*fragments, rest]
