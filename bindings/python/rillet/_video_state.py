"""The file of `Video.save_state`, which `rillet video --save-state` shares. docs/state.md describes it."""

import json
import os
import secrets
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ._decoder import PixelFormat
from ._errors import BadFileError, IoError, NotFoundError, UnsupportedError
from ._media import File
from ._tensors import Array

_FORMAT, _HEADER = 1, "video.json"


@dataclass
class VideoState:
    sampler: bytes
    decoder: bytes
    frames_left: int | None
    is_sampled: bool
    # Frames that were decoded and not yet given to the caller, and their format.
    waiting: tuple[Array, PixelFormat] | None

    def write(self, path: File) -> None:
        """The file is replaced whole, or not at all."""
        waiting = self.waiting and {"format": self.waiting[1], "shape": self.waiting[0].shape}
        header = {"format": _FORMAT, "frames_left": self.frames_left, "is_sampled": self.is_sampled, "waiting": waiting}
        entries = {_HEADER: json.dumps(header).encode(), "sampler": self.sampler, "decoder": self.decoder}
        entries |= {"waiting": self.waiting[0].tobytes()} if self.waiting else {}
        target = Path(path).resolve()
        partial = target.with_name(f"rillet-{secrets.token_hex(4)}.partial")
        try:
            if target.exists() and not target.is_file():
                raise OSError(0, "it is not an ordinary file")
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                with zipfile.ZipFile(file, "w") as archive:
                    for name, content in entries.items():
                        archive.writestr(name, content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise IoError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)

    @staticmethod
    def read(path: File) -> "VideoState":
        failure = f"cannot resume from {os.fspath(path)}"
        try:
            with zipfile.ZipFile(path) as archive:
                if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
                    raise ValueError("it is compressed")
                header = json.loads(archive.read(_HEADER))
                if header["format"] != _FORMAT:
                    raise UnsupportedError(f"{failure}: it has the format {header['format']}, which needs a later rillet")
                if header.get("shots", {}).get("waiting"):
                    raise UnsupportedError(f"{failure}: it has shots to come, which only `rillet video --resume` follows")
                if waiting := header["waiting"]:
                    dtype = np.float32 if waiting["format"] == "rgb32f" else np.uint8
                    waiting = np.frombuffer(archive.read("waiting"), dtype).reshape(waiting["shape"]).copy(), waiting["format"]
                left, is_sampled = header["frames_left"], header.get("is_sampled", False)
                return VideoState(archive.read("sampler"), archive.read("decoder"), left, is_sampled, waiting)
        except FileNotFoundError:
            raise NotFoundError(f"{failure}: there is no such file") from None
        except OSError as error:
            raise IoError(f"{failure}: {error.strerror}") from None
        except (zipfile.BadZipFile, AttributeError, EOFError, KeyError, TypeError, ValueError) as error:
            raise BadFileError(f"{failure}: it is not a video's state, or it is damaged: {error}") from None
