"""`rillet_storage`: saving and forking samplers, caches, decoders and encoders."""

import os
from ctypes import addressof, c_char, c_char_p, c_void_p, cast, sizeof
from typing import Self

from . import _abi
from ._interrupts import interruptible
from ._library import c_string, call
from ._media import File
from ._object import Object


def storage_of(saved: File | bytes) -> _abi.Storage:
    """The storage of a path, or of bytes that it borrows."""
    if isinstance(saved, bytes):
        return _abi.Storage(sizeof(_abi.Storage), None, cast(c_char_p(saved), c_void_p), len(saved))
    return _abi.Storage(sizeof(_abi.Storage), c_string(os.fspath(saved), "the path"))


class Stateful(Object):
    def fork(self) -> Self:
        """A copy that goes on from here. The two share their caches' memory until either writes."""
        return type(self)(interruptible(lambda: self._child(self._KIND, f"{self._KIND}_fork")), self._place)

    def save(self, path: File) -> None:
        """Writes the object's whole state. The file is replaced whole, or not at all."""
        call(f"{self._KIND}_save", self._handle, storage_of(os.fsdecode(path)))

    def to_bytes(self) -> bytes:
        """The bytes that `save` would write."""
        storage = _abi.Storage(sizeof(_abi.Storage))
        call(f"{self._KIND}_save", self._handle, storage)
        buffer = (c_char * storage.used)()
        storage.buffer, storage.buffer_size = addressof(buffer), len(buffer)
        call(f"{self._KIND}_save", self._handle, storage)
        return bytes(buffer)
