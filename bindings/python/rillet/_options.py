"""Keyword arguments as `rillet_options`."""

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ._errors import InvalidArgumentError
from ._library import Handle, c_int64, c_string, call
from ._object import Object
from ._tensors import Borrowed, is_tensor


def options_of(values: Mapping[str, Any], cuda_stream: int = 0) -> Handle:
    options = Handle("options", "options_create")
    for name, value in values.items():
        _set(options, c_string(name, "an option's name"), value.item() if isinstance(value, np.generic) else value, cuda_stream)
    return options


def _set(options: Handle, name: bytes, value: Any, cuda_stream: int) -> None:
    what = f"option `{name.decode()}`"
    if isinstance(value, bool):
        call("options_set_bool", options, name, value)
    elif isinstance(value, int):
        call("options_set_int", options, name, c_int64(value, what))
    elif isinstance(value, float):
        call("options_set_float", options, name, value)
    elif isinstance(value, str | os.PathLike):
        call("options_set_string", options, name, c_string(value, what))
    elif isinstance(value, bytes):
        call("options_set_bytes", options, name, value, len(value))
    elif isinstance(value, Object) and value._KIND == "cache":
        options.needs.append(value._handle)
        call("options_set_cache", options, name, value._handle)
    elif is_tensor(value):
        options.needs.append(tensor := Borrowed(value, cuda_stream, what))
        call("options_set_tensor", options, name, tensor.raw)
    elif isinstance(value, Mapping):
        options.needs.append(inner := options_of(value, cuda_stream))
        call("options_set_map", options, name, inner)
    elif isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        for item in value:
            options.needs.append(inner := options_of(item, cuda_stream))
            call("options_append_map", options, name, inner)
    else:
        try:
            text = json.dumps(value, allow_nan=False, default=_plain)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{what}: {error}") from None
        call("options_set_json", options, name, text.encode())


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} cannot be given here")
