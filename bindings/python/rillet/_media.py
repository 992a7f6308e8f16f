"""Images and videos in files, in Pillow and in notebooks."""

import base64
import contextlib
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _program
from ._errors import BadFileError, InvalidArgumentError, IoError, NotFoundError
from ._tensors import Array

if TYPE_CHECKING:
    import PIL.Image

File = str | os.PathLike[str]
# What `rillet pixels write` makes an output's metadata from.
Origin = dict[str, Any]


def _read(kind: str, path: File) -> tuple[Array, int | None]:
    if not os.path.exists(path):
        raise NotFoundError(f"there is no file {os.fspath(path)}")
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with _program.start("pixels", f"read-{kind}", os.path.abspath(path), **streams) as process:
        printed, said = process.communicate()
    _program.check(process, said, BadFileError)
    end = printed.index(b"\n")
    heading = json.loads(printed[:end])
    return np.frombuffer(printed, np.uint8, offset=end + 1).reshape(heading["shape"]).copy(), heading["fps"]


def read_image(path: File) -> "Image":
    """A PNG, JPEG or WebP file as the commands read it: upright sRGB, as uint8 [height, width, 4]."""
    return _read("image", path)[0].view(Image)


def read_video(path: File) -> Array:
    """A Y4M file, or any that ffmpeg reads, as uint8 [frames, height, width, 3]."""
    return _read("video", path)[0]


def with_files_read(options: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """The options with the pixels of each image or video that is given as a path. `schema` has those that the task takes."""
    read = dict(options)
    for name, value in options.items():
        spec = schema.get(name, {})
        if name == "items" and isinstance(value, list | tuple):
            fields = spec.get("items", {}).get("fields", {})
            read[name] = [with_files_read(item, fields) if isinstance(item, dict) else item for item in value]
        elif spec.get("type") != "tensor":
            continue
        elif name == "reference_images" and isinstance(value, list | tuple) and _are_paths(*value):
            images = [read_image(path) for path in value]
            if len({image.shape for image in images}) != 1:
                raise InvalidArgumentError("`reference_images` must be one or more images of one size")
            read[name] = np.stack(images)
        elif name in ("image", "last_image") and _are_paths(value):
            read[name] = read_image(value)
        elif name in ("video", "control_video", "control_mask") and _are_paths(value):
            frames, fps = _read("video", value)
            read[name] = frames.mean(-1, keepdims=True).astype(np.uint8) if name == "control_mask" else frames
            if name == "video" and "fps" in schema and options.get("fps") is None:
                read["fps"] = fps
    return read


def _are_paths(*values: object) -> bool:
    return all(isinstance(value, str | os.PathLike) for value in values)


def _rgb_bytes(frames: object, format: str | None) -> Array:
    """One frame or several, as uint8 [count, height, width, 3]."""
    pixels = np.asarray(frames)
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (3, 4) or (pixels.dtype != np.uint8 and pixels.dtype.kind != "f"):
        raise InvalidArgumentError(
            f"frames must be [height, width, 3 or 4], as uint8 or floats, not {pixels.dtype} {pixels.shape}"
        )
    if pixels.dtype != np.uint8:
        if not np.all(np.abs(pixels) <= 1):
            raise InvalidArgumentError("frames of floats must lie from -1 to 1")
        pixels = np.rint((pixels.astype(np.float32) + 1) * 127.5).astype(np.uint8)
    colours = pixels[..., 2::-1] if format == "bgra8" else pixels[..., :3]
    return colours[None] if colours.ndim == 3 else colours


def write(
    path: File,
    blocks: Iterable[object],
    *,
    fps: int | None,
    format: str | None = None,
    size: tuple[int, int] | None = None,
    origin: Origin | None = None,
) -> None:
    """Writes a video, or without `fps` an image. Given the height and width, it refuses a bad path before it takes a block."""
    frames = (frame for block in blocks for frame in _rgb_bytes(block, format))
    first = [] if size else list(itertools.islice(frames, 1))
    if not size and not first:
        raise InvalidArgumentError("there are no frames to save")
    height, width = size or first[0].shape[:2]
    heading = json.dumps({"width": width, "height": height, "fps": fps, "origin": origin}, default=_json_value)
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = _program.start("pixels", "write", os.path.abspath(path), **streams)
    assert process.stdin and process.stdout
    try:
        # The program says why it has stopped reading.
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(heading.encode() + b"\n")
            process.stdin.flush()
            for frame in itertools.chain(first, frames) if process.stdout.read(1) else []:
                if frame.shape[:2] != (height, width):
                    raise InvalidArgumentError(f"a frame is {frame.shape[1]}x{frame.shape[0]}, and the first {width}x{height}")
                process.stdin.write(b"f" + frame.tobytes())
            process.stdin.write(b".")
    finally:
        _, said = process.communicate()
    _program.check(process, said, IoError)


def _json_value(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item() if isinstance(value, np.generic) else None


@dataclass(frozen=True)
class VideoFile(os.PathLike[str]):
    """The path of a video that has been saved. A notebook plays it, if it is an MP4."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__

    def _repr_html_(self) -> str | None:
        if self.path.suffix.lower() != ".mp4":
            return None
        return f'<video controls loop src="data:video/mp4;base64,{base64.b64encode(self.path.read_bytes()).decode()}"></video>'


def save_video(path: File, frames: Iterable[object], fps: int) -> VideoFile:
    """Writes RGB frames, or blocks of them, to an .mp4 or a .y4m file. Floats go from -1 to 1."""
    write(path, frames, fps=fps)
    return VideoFile(Path(path).absolute())


class Image(np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array of [height, width, channels] that can save itself, and that a notebook shows."""

    _format: str | None = None
    # An array that is derived from this one is another image, so it has no metadata.
    _origin: Origin | None = None

    def __array_finalize__(self, source: object) -> None:
        self._format = getattr(source, "_format", None)

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Arithmetic gives plain arrays and numbers."""
        return result[()] if return_scalar else result.view(np.ndarray)

    def save(self, path: File, *, metadata: bool = True) -> None:
        """Writes a .png or a .jpg file in RGB, with the prompt, the seed and the settings unless `metadata` is false."""
        write(path, [self._one_frame()], fps=None, origin=self._origin if metadata else None)

    def to_pillow(self) -> "PIL.Image.Image":
        """The image in RGB."""
        import PIL.Image

        return PIL.Image.fromarray(self._one_frame())

    def _one_frame(self) -> Array:
        if self.ndim != 3:
            raise InvalidArgumentError(f"an image is [height, width, channels], not {self.shape}")
        return np.ascontiguousarray(_rgb_bytes(self, self._format)[0])

    def _repr_png_(self) -> bytes | None:
        # A slice may be no image, and is then shown as numbers.
        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(InvalidArgumentError):
            self.save(Path(folder, "image.png"))
            return Path(folder, "image.png").read_bytes()
        return None
