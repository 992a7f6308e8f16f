"""The base class of runtimes, models, samplers, caches, decoders, encoders and players."""

import json
from ctypes import c_char_p
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from . import _abi
from ._errors import StateError
from ._library import Handle, call
from ._tensors import View, copy_of


@dataclass(frozen=True)
class Place:
    """A runtime's device, and the caller's stream there."""

    device: _abi.Device
    cuda_stream: int


def results(maker: str, *arguments: object) -> dict[str, Any]:
    """The options that the function `maker` writes, with copies of their tensors."""
    return values_of(Handle("options", maker, *arguments))


def values_of(options: Handle) -> dict[str, Any]:
    text, tensor = c_char_p(), _abi.Tensor()
    call("options_get_json", options, None, text)
    values: dict[str, Any] = json.loads(text.value or b"{}")
    for name, value in values.items():
        if isinstance(value, dict) and value.keys() == {"dtype", "shape"}:
            call("options_get_tensor", options, name.encode(), tensor)
            values[name] = copy_of(tensor)
    return values


class Object:
    _KIND: ClassVar[str]

    def __init__(self, handle: Handle, place: Place) -> None:
        self._open_handle: Handle | None = handle
        self._place = place

    @property
    def _handle(self) -> Handle:
        if (handle := self._open_handle) is None:
            raise StateError(f"the {self._KIND} is closed")
        return handle

    @property
    def _runtime(self) -> object:
        """The runtime's handle, which holds the callbacks. Every other handle keeps it as the first thing that it needs."""
        return self._handle if self._KIND == "runtime" else self._handle.needs[0]

    def _child(self, kind: str, maker: str, *arguments: object) -> Handle:
        return Handle(kind, maker, self._handle, *arguments, needs=self._runtime)

    def _view_of(self, lent: _abi.Tensor) -> View:
        runtime = self._runtime
        return View(Handle("array", "array_create", runtime, lent, needs=runtime), self._place.cuda_stream)

    def describe(self) -> dict[str, Any]:
        """The options in force, and whatever else the object tells of itself."""
        return results(f"{self._KIND}_describe", self._handle)

    def close(self) -> None:
        """Frees it without waiting for garbage collection. What was made from it goes on working."""
        self._open_handle = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a {self._KIND} cannot be copied or pickled")
