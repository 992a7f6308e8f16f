"""`rillet_runtime`, and the functions that need none."""

import ctypes
import logging
import os
from collections.abc import Callable
from typing import Any, Unpack

from . import _abi
from ._exit import CALLS
from ._interrupts import interruptible, is_interrupted
from ._library import Handle, c_string, call, functions
from ._model import Model
from ._object import Object, Place, results
from ._options import options_of
from ._program import fetch, is_hub_name
from ._schemas import LoadOptions, RuntimeAndLoadOptions, RuntimeOptions

Path = str | os.PathLike[str]
Progress = Callable[[str, int, int], bool | None]

_LOGGER = logging.getLogger("rillet")
_LEVELS = {_abi.LOG_WARNING: logging.WARNING, _abi.LOG_INFO: logging.INFO}


def _callbacks(progress: Progress | None) -> _abi.Callbacks:
    def log(_: int, level: int, message: bytes) -> None:
        _LOGGER.log(_LEVELS.get(level, logging.DEBUG), "%s", message.decode())

    def should_cancel(_: int, stage: bytes, done: int, total: int) -> bool:
        try:
            if is_interrupted() or CALLS.must_stop():
                return True
            return progress is not None and progress(stage.decode(), done, total) is False
        except SystemExit:
            return True
        except Exception:
            _LOGGER.exception("`progress` failed, so the call is cancelled")
            return True

    return _abi.Callbacks(ctypes.sizeof(_abi.Callbacks), None, _abi.Log(log), _abi.Progress(should_cancel))


class Runtime(Object):
    """The plugins and one device. `progress(stage, done, total)` hears of slow work, and cancels it by returning False."""

    _KIND = "runtime"

    def __init__(self, *, progress: Progress | None = None, **options: Unpack[RuntimeOptions]) -> None:
        request, callbacks = options_of(options), _callbacks(progress)
        handle = interruptible(lambda: Handle("runtime", "runtime_create", request, callbacks, needs=callbacks))
        in_force = results("runtime_describe", handle)["options"]
        kind, _, index = in_force["device"].partition(":")
        device = _abi.Device(_abi.DEVICE_CPU if kind == "cpu" else _abi.DEVICE_CUDA, int(index or 0))
        super().__init__(handle, Place(device, in_force["cuda_stream"]))

    def load(self, path: Path, /, **options: Unpack[LoadOptions]) -> Model:
        """Loads a model from a folder, a weight file in it, or `OWNER/NAME` on the Hugging Face hub."""
        place, located = fetch(path, dict(options))
        arguments = c_string(place, "the path"), options_of(located, self._place.cuda_stream)
        model = Model(interruptible(lambda: self._child("model", "model_load", *arguments)), self._place)
        model._source = {"model": path if is_hub_name(path) else os.path.abspath(path), "load": options}
        return model

    def pack(self, path: Path, folder: Path, /, **options: Unpack[LoadOptions]) -> None:
        """Writes the model, as `load` would have it, to a new or empty folder."""
        place, located = fetch(path, dict(options))
        arguments = c_string(place, "the path"), options_of(located, self._place.cuda_stream), c_string(folder, "the folder")
        interruptible(lambda: call("model_pack", self._handle, *arguments))


def load(path: Path, /, *, progress: Progress | None = None, **options: Unpack[RuntimeAndLoadOptions]) -> Model:
    """Loads a model on a runtime of its own. The options of both may be given."""
    of_model: dict[str, Any] = dict(options)
    of_runtime = {name: of_model.pop(name) for name in options.keys() & probe(cuda=False)["runtime_options"].keys()}
    return Runtime(progress=progress, **of_runtime).load(path, **of_model)


def probe(**options: Any) -> dict[str, Any]:
    """This machine's GPUs, CUDA libraries and plugins, with the reason why any cannot be used."""
    return results("probe", options_of(options))


def ranks_id() -> str:
    """A new NCCL unique id. One rank asks for it, and all give it as the option `ranks_id`."""
    text = ctypes.create_string_buffer(_abi.RANKS_ID_BYTES)
    call("ranks_id", text)
    return text.value.decode()


def version() -> str:
    """The library's version."""
    return str(functions()["version"]().decode())
