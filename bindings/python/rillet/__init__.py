"""Generative models, a step at a time."""

from ._cache import Cache
from ._decoder import Decoder, PixelFormat
from ._encoder import Encoder
from ._errors import (
    BadFileError,
    BusyError,
    CancelledError,
    DeviceError,
    Error,
    FullError,
    InternalError,
    InvalidArgumentError,
    IoError,
    NotFiniteError,
    NotFoundError,
    OutOfMemoryError,
    RanksError,
    StateError,
    UnsupportedError,
)
from ._media import Image, VideoFile, read_image, read_video, save_video
from ._model import Model
from ._player import Frame, Player, Snapshot
from ._runtime import Runtime, load, probe, ranks_id, version
from ._sampler import Sampler, Step, step_batch
from ._tensors import View
from ._video import Video

__all__ = [
    "BadFileError",
    "BusyError",
    "Cache",
    "CancelledError",
    "Decoder",
    "DeviceError",
    "Encoder",
    "Error",
    "Frame",
    "FullError",
    "Image",
    "InternalError",
    "InvalidArgumentError",
    "IoError",
    "Model",
    "NotFiniteError",
    "NotFoundError",
    "OutOfMemoryError",
    "PixelFormat",
    "Player",
    "RanksError",
    "Runtime",
    "Sampler",
    "Snapshot",
    "StateError",
    "Step",
    "UnsupportedError",
    "Video",
    "VideoFile",
    "View",
    "load",
    "probe",
    "ranks_id",
    "read_image",
    "read_video",
    "save_video",
    "step_batch",
    "version",
]
