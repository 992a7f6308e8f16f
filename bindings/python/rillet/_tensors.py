"""Tensors in and out through DLPack, whose `DLTensor` is a `rillet_tensor`."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._errors import InvalidArgumentError, UnsupportedError
from ._library import Handle, call
from ._pillow import is_image, srgb_bytes

Array = NDArray[Any]

# DLPack's names for CUDA streams.
_LEGACY_STREAM, _NO_ORDER = 1, -1
# In a `DLManagedTensorVersioned`, a version, a context, a deleter and flags come first.
_VERSIONED_OFFSET = 32
_KINDS = {_abi.DTYPE_INT: "i", _abi.DTYPE_UINT: "u", _abi.DTYPE_FLOAT: "f"}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _inside(capsule: object) -> _abi.Tensor:
    name = _capsule_name(capsule)
    return _abi.Tensor.from_address(_capsule_pointer(capsule, name) + (_VERSIONED_OFFSET if name == b"dltensor_versioned" else 0))


def is_tensor(value: object) -> bool:
    # Asking an image for its array interface would decode and copy it.
    return is_image(value) or hasattr(value, "__dlpack__") or hasattr(value, "__array_interface__")


class Borrowed:
    """The caller's tensor, ready in the order of `cuda_stream`, for as long as this lives."""

    def __init__(self, value: Any, cuda_stream: int, what: str) -> None:
        if not is_tensor(value):
            raise InvalidArgumentError(f"{what} must be an array or a tensor, not {type(value).__name__}")
        if is_image(value):
            value = srgb_bytes(value, what)
        elif not hasattr(value, "__dlpack__"):
            value = np.asarray(value)
        stream = cuda_stream or _LEGACY_STREAM if value.__dlpack_device__()[0] == _abi.DEVICE_CUDA else None
        try:
            try:
                self._capsule = value.__dlpack__(stream=stream, max_version=(1, 0))
            except TypeError:
                # A producer from before DLPack 1.0.
                self._capsule = value.__dlpack__(stream=stream)
        except BufferError as error:
            raise InvalidArgumentError(f"{what}: {error}") from None
        self.raw = _inside(self._capsule)


def dense_tensor(data: int, device: _abi.Device, dtype: _abi.Dtype, shape: Sequence[int]) -> _abi.Tensor:
    return _abi.Tensor(data, device, len(shape), dtype, (ctypes.c_int64 * len(shape))(*shape))


def _overlay(raw: _abi.Tensor, kind: str, owner: object) -> Array:
    """An array with the tensor's address and layout. It must not be read unless that address is the host's."""
    width, shape = raw.dtype.bits // 8, tuple(raw.shape[: raw.ndim])
    if not raw.data:
        return np.empty(shape, f"{kind}{width}")
    strides = tuple(stride * width for stride in raw.strides[: raw.ndim]) if raw.strides else None
    layout = {
        "version": 3,
        "data": (raw.data + raw.byte_offset, False),
        "typestr": f"<{kind}{width}",
        "shape": shape,
        "strides": strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


def copy_of(raw: _abi.Tensor) -> Array:
    """A NumPy copy of a tensor that is on the host."""
    if raw.dtype.code not in _KINDS:
        raise UnsupportedError("NumPy has no type for this tensor; take a view of it")
    return _overlay(raw, _KINDS[raw.dtype.code], None).copy()


class View:
    """A read-only tensor on the library's device, which owns its memory. `from_dlpack`, in any array library, shares it."""

    def __init__(self, array: Handle, cuda_stream: int) -> None:
        call("array_read", array, cuda_stream, raw := _abi.Tensor())
        self._array, self._overlay = array, _overlay(raw, "u", array)
        self._device, self._code = (int(raw.device.kind), int(raw.device.index)), raw.dtype.code
        self.shape: tuple[int, ...] = self._overlay.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        on_host = self._device[0] == _abi.DEVICE_CPU
        if dl_device not in (None, self._device) or (copy and not on_host):
            raise BufferError("a view cannot be moved, or copied on a GPU; take it as it is, and copy the result")
        if not on_host and stream != _NO_ORDER:
            call("array_read", self._array, stream or _LEGACY_STREAM, _abi.Tensor())
        overlay = self._overlay.view()
        # Before DLPack 1.0 a capsule cannot say that it is read-only, and NumPy would refuse to make one.
        if max_version is not None and max_version[0] >= 1:
            overlay.flags.writeable = False
        # NumPy makes the capsule, since its deleter is safe on any thread and at exit, and one written in Python is not.
        capsule = overlay.__dlpack__(max_version=max_version, copy=bool(copy))
        raw = _inside(capsule)
        raw.device, raw.dtype.code = _abi.Device(*self._device), self._code
        return capsule
