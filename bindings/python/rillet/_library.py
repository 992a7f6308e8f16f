"""Finding the library, calling it, and owning its handles."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

from . import _abi
from ._errors import Error, InvalidArgumentError, NotFoundError, from_code
from ._exit import CALLS
from ._platform import LIBRARY, NVIDIA_FOLDERS

NATIVE = Path(__file__).parent / "native"
_CANCELS = {"sampler_step": "sampler_cancel", "decoder_push": "decoder_cancel", "encoder_push": "encoder_cancel"}


def show_nvidia_wheels() -> None:
    """The library cannot see `sys.path`, and an environment need not be activated."""
    known = [folder for folder in os.environ.get("RILLET_CUDA_PATH", "").split(os.pathsep) if folder]
    sites = [Path(site) for site in sys.path if os.path.isabs(site)]
    wheels = [str(folder) for site in sites for pattern in NVIDIA_FOLDERS for folder in sorted(site.glob(pattern))]
    if wheels:
        os.environ["RILLET_CUDA_PATH"] = os.pathsep.join(dict.fromkeys(known + wheels))


@functools.cache
def functions() -> dict[str, Any]:
    show_nvidia_wheels()
    try:
        library = ctypes.CDLL(os.environ.get("RILLET_LIBRARY") or str(NATIVE / LIBRARY))
    except OSError as error:
        raise NotFoundError(
            f"{error}; install the package with pip, or set RILLET_LIBRARY to a librillet.so or a rillet.dll"
        ) from None
    signatures = {name: (ctypes.c_void_p, arguments) for name, arguments in _abi.FALLIBLE.items()} | _abi.INFALLIBLE
    return {
        name: ctypes.CFUNCTYPE(result, *arguments)((f"rillet_{name}", library))
        for name, (result, arguments) in signatures.items()
    }


def take_error(raw: int) -> Error:
    table = functions()
    try:
        return from_code(table["error_code"](raw), table["error_message"](raw).decode())
    finally:
        table["error_release"](raw)


def call(name: str, *arguments: object) -> None:
    table = functions()
    cancel = functools.partial(table[_CANCELS[name]], arguments[0]) if name in _CANCELS else None
    if raw := CALLS.run(functools.partial(table[name], *arguments), cancel):
        raise take_error(raw)


class Handle:
    """The handle that the C function `maker` creates. It is released with its last reference, so never during a call."""

    # The module's names may be gone when the last handles are released.
    _calls = CALLS

    def __init__(self, kind: str, maker: str, *arguments: object, needs: object = None) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._release = functions()[f"{kind}_release"]
        self.needs = [needs]
        call(maker, *arguments, self._as_parameter_)

    def release(self) -> None:
        """Only for when no call can be using it."""
        if self._as_parameter_ and not self._calls.are_stranded():
            self._release(self._as_parameter_)
            self._as_parameter_.value = None

    __del__ = release


def c_string(text: str | os.PathLike[str], what: str) -> bytes:
    try:
        encoded = str.encode(os.fspath(text))
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a string, not {type(text).__name__}") from None
    except UnicodeError:
        raise InvalidArgumentError(f"{what} is not valid Unicode") from None
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{what} holds a NUL character")
    return encoded


def c_int64(number: int, what: str, least: int = -(2**63)) -> int:
    """ctypes would drop the high bits of a number that does not fit."""
    if not least <= number < 2**63:
        raise InvalidArgumentError(f"{what} is {number}, and must be from {least} to {2**63 - 1}")
    return number
