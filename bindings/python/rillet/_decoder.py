"""`rillet_decoder`"""

from collections.abc import Callable
from ctypes import c_int64 as Count
from ctypes import sizeof
from typing import Literal, TypeVar

from . import _abi
from ._errors import InvalidArgumentError
from ._interrupts import interruptible
from ._library import c_int64, call, functions
from ._saving import Stateful
from ._tensors import Array, Borrowed, View, copy_of, dense_tensor

PixelFormat = Literal["rgb8", "rgba8", "bgra8", "rgb32f"]
Frames = TypeVar("Frames", Array, View)

_BYTE, _FLOAT = _abi.Dtype(_abi.DTYPE_UINT, 8, 1), _abi.Dtype(_abi.DTYPE_FLOAT, 32, 1)
_HOST = _abi.Device(_abi.DEVICE_CPU, 0)
FORMATS = {
    "rgb8": (_abi.FORMAT_RGB8, _BYTE, 3),
    "rgba8": (_abi.FORMAT_RGBA8, _BYTE, 4),
    "bgra8": (_abi.FORMAT_BGRA8, _BYTE, 4),
    "rgb32f": (_abi.FORMAT_RGB32F, _FLOAT, 3),
}


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise InvalidArgumentError(f"the format `{format}` is not one of {', '.join(FORMATS)}")


class Decoder(Stateful):
    """A streaming decoder of latents. Its frames are [count, height, width, channels]."""

    _KIND = "decoder"
    # A take whose copy failed, and the frames that the library still lends, so that the take can be repeated.
    _uncopied: tuple[tuple[PixelFormat, int | None, int], _abi.Tensor] | None = None

    def push(self, latents: object) -> None:
        """Decodes the next latents. On CUDA it queues the work and returns."""
        tensor = Borrowed(latents, self._place.cuda_stream, "the latents")
        self._push(tensor.raw)

    def _push(self, latents: _abi.Tensor) -> None:
        interruptible(lambda: call("decoder_push", self._handle, latents))

    def ready(self) -> int:
        """How many frames can be taken without waiting."""
        ready = Count()
        call("decoder_poll", self._handle, ready)
        return ready.value

    def take(self, format: PixelFormat = "rgb8", most: int | None = None) -> Array | None:
        """A copy, on the host, of frames of the oldest push that has any left."""
        return self._take(format, most, _HOST, copy_of)

    def take_view(self, format: PixelFormat = "rgb8", most: int | None = None) -> View | None:
        """As `take`, but on the runtime's device, read-only and with no wait."""
        return self._take(format, most, self._place.device, self._view_of)

    def _take(
        self, format: PixelFormat, most: int | None, device: _abi.Device, copy: Callable[[_abi.Tensor], Frames]
    ) -> Frames | None:
        request = format, most, device.kind
        if self._uncopied is None or self._uncopied[0] != request or self._open_handle is None:
            lent = self._borrow(format, most, device)
            self._uncopied = None if lent is None else (request, lent)
        frames = None if self._uncopied is None else copy(self._uncopied[1])
        self._uncopied = None
        return frames

    def _borrow(self, format: PixelFormat, most: int | None, device: _abi.Device) -> _abi.Tensor | None:
        check_format(format)
        code, dtype, channels = FORMATS[format]
        frames = _abi.Frames(
            sizeof(_abi.Frames), code, device.kind, capacity=0 if most is None else c_int64(most, "`most`", least=1)
        )
        self._uncopied = None
        call("decoder_take", self._handle, frames)
        return (
            dense_tensor(frames.data, device, dtype, [frames.count, frames.height, frames.width, channels])
            if frames.count
            else None
        )

    def cancel(self) -> None:
        """Makes the push in progress, or else the next, raise `CancelledError`. Any thread may call it.

        A video's decoder that was stopped halfway must be reset.
        """
        functions()["decoder_cancel"](self._open_handle)

    def reset(self) -> None:
        """Drops the waiting frames and starts a new video. It also mends a decoder that has failed."""
        self._uncopied = None
        call("decoder_reset", self._handle)
