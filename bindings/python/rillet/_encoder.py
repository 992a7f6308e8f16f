"""`rillet_encoder`, and the frames that it and a player take."""

from ctypes import sizeof
from typing import Any

from . import _abi
from ._decoder import FORMATS, PixelFormat, check_format
from ._errors import InvalidArgumentError
from ._interrupts import interruptible
from ._library import Handle, call, functions
from ._object import values_of
from ._sampler import Sampler
from ._saving import Stateful
from ._tensors import Borrowed


def pixels_of(frames: Borrowed, format: PixelFormat | None) -> _abi.Pixels:
    """A view of [count, height, width, channels], or of one frame. Without a format, it is RGB or RGBA."""
    raw, problem = frames.raw, "the frames must be [height, width, channels] or [count, height, width, channels]"
    if raw.ndim not in (3, 4):
        raise InvalidArgumentError(f"{problem}, not {raw.shape[: raw.ndim]}")
    count, height, width, channels = shape = [1, *raw.shape[: raw.ndim]][-4:]
    format = format or ("rgb32f" if raw.dtype.code == _abi.DTYPE_FLOAT else "rgba8" if channels == 4 else "rgb8")
    check_format(format)
    code, dtype, wanted_channels = FORMATS[format]
    if (raw.dtype.code, raw.dtype.bits, channels) != (dtype.code, dtype.bits, wanted_channels):
        kind = "float32" if dtype.code == _abi.DTYPE_FLOAT else "uint8"
        raise InvalidArgumentError(f"{problem}, and as {format} they need {wanted_channels} channels of {kind}")
    strides = [0, *raw.strides[: raw.ndim]][-4:] if raw.strides else [height * width * channels, width * channels, channels, 1]
    pitch = strides[1] if height > 1 else strides[0] if count > 1 else width * channels
    packed = [height * pitch, pitch, channels, 1]
    is_packed = all(side == 1 or stride == wanted for side, stride, wanted in zip(shape, strides, packed, strict=True))
    if 0 not in shape and (pitch < width * channels or not is_packed):
        raise InvalidArgumentError("the frames may have padded rows, but no other strides; pass a contiguous copy")
    sides = min(width, 2**31 - 1), min(height, 2**31 - 1)
    data = (raw.data or 0) + raw.byte_offset
    return _abi.Pixels(sizeof(_abi.Pixels), code, raw.device.kind, data, pitch * dtype.bits // 8, *sides, count)


class Encoder(Stateful):
    """A streaming encoder of frames, whose tensors a stream takes as updates."""

    _KIND = "encoder"

    def push(self, frames: object, format: PixelFormat | None = None) -> None:
        """Encodes the next frames, which may have any size. On CUDA it queues the work and returns."""
        tensor = Borrowed(frames, self._place.cuda_stream, "the frames")
        pixels = pixels_of(tensor, format)
        interruptible(lambda: call("encoder_push", self._handle, pixels))

    def finish(self) -> None:
        """Ends the video, so that frames which were waiting for later ones are encoded too."""
        call("encoder_finish", self._handle)

    def _take(self, device: int) -> Handle | None:
        updates = Handle("options", "encoder_take", self._handle, device)
        return updates if updates._as_parameter_ else None

    def take(self) -> dict[str, Any]:
        """Copies, on the host, of the tensors that were made since the last take."""
        return {} if (updates := self._take(_abi.DEVICE_CPU)) is None else values_of(updates)

    def feed(self, stream: Sampler) -> bool:
        """Gives those tensors to a stream without moving them off the device, and tells whether there were any."""
        handle = stream._handle
        if (updates := self._take(_abi.DEVICE_ANY)) is not None:
            call("sampler_update", handle, updates)
        return updates is not None

    def cancel(self) -> None:
        """Makes the push in progress, or else the next, raise `CancelledError`. Any thread may call it."""
        functions()["encoder_cancel"](self._open_handle)

    def reset(self) -> None:
        """Drops the waiting tensors and starts a new video. It also mends an encoder that has failed."""
        call("encoder_reset", self._handle)
