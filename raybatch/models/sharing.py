"""One copy of each of a base's tensors, for all the models that a process loads over that base."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import Tensor, nn

_held: WeakValueDictionary[tuple[object, str], Tensor] = WeakValueDictionary()


def mark(model: nn.Module, group: str) -> None:
    """Say that the model's parameters are those of every other model that is marked so."""
    for name, parameter in model.named_parameters():
        vars(parameter)["origin"] = group, name


def unmark(tensor: Tensor) -> None:
    vars(tensor).pop("origin", None)


@contextmanager
def unmarking_changes(model: nn.Module) -> Iterator[None]:
    """A parameter that is written to within this context is the model's own from then on."""
    before = [(p, p._version, p.data_ptr()) for p in model.parameters()]
    yield
    for parameter, version, address in before:
        if (parameter._version, parameter.data_ptr()) != (version, address):
            unmark(parameter)


def share(model: nn.Module) -> None:
    """Put in place of each marked parameter the one that another model holds, if any does."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, once(parameter, "parameter", lambda own: own))


def once(weight: Tensor, form: str, make: Callable[[Tensor], Tensor]) -> Tensor:
    """`make(weight)`; of a marked weight, the one in this `form` that is in use already."""
    if (origin := vars(weight).get("origin")) is None:
        return make(weight)
    key = origin, f"{form} of {weight.dtype}"
    if (made := _held.get(key)) is None:
        made = _held[key] = make(weight)
    return made
