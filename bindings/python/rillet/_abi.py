"""The constants, structs and functions of `rillet.h`."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

RANKS_ID_BYTES = 257
LOG_WARNING, LOG_INFO = 1, 2
DEVICE_ANY, DEVICE_CPU, DEVICE_CUDA = -1, 1, 2
DTYPE_INT, DTYPE_UINT, DTYPE_FLOAT = 0, 1, 2
FORMAT_RGB8, FORMAT_RGBA8, FORMAT_BGRA8, FORMAT_RGB32F = 0, 1, 2, 3

Log = CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
Progress = CFUNCTYPE(c_int32, c_void_p, c_char_p, c_uint64, c_uint64)


class Device(Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


class Dtype(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("ndim", c_int32),
        ("dtype", Dtype),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Frames(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("format", c_uint32),
        ("device", c_int32),
        ("buffer", c_void_p),
        ("buffer_size", c_size_t),
        ("buffer_row_pitch", c_size_t),
        ("capacity", c_int64),
        ("data", c_void_p),
        ("row_pitch", c_size_t),
        ("width", c_int32),
        ("height", c_int32),
        ("first", c_int64),
        ("count", c_int64),
    )


class Pixels(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("format", c_uint32),
        ("device", c_int32),
        ("data", c_void_p),
        ("row_pitch", c_size_t),
        ("width", c_int32),
        ("height", c_int32),
        ("count", c_int64),
    )


class PlayerFrame(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("is_new", c_int32),
        ("done", c_int32),
        ("data", c_void_p),
        ("row_pitch", c_size_t),
        ("width", c_int32),
        ("height", c_int32),
        *((name, c_int64) for name in ("index", "change", "input_index")),
        *((name, c_double) for name in ("input_time", "ready_time", "time", "now", "next_time")),
        *((name, c_int64) for name in ("late_frames", "dropped_frames", "dropped_inputs")),
    )


class Storage(Structure):
    _fields_ = (("size", c_size_t), ("path", c_char_p), ("buffer", c_void_p), ("buffer_size", c_size_t), ("used", c_size_t))


class Callbacks(Structure):
    _fields_ = (("size", c_size_t), ("user", c_void_p), ("log", Log), ("progress", Progress))


class Step(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("ready", c_char_p),
        ("first", c_int64),
        ("count", c_int64),
        ("steps_left", c_int32),
        ("done", c_int32),
    )


_handle, _place, _text = c_void_p, POINTER(c_void_p), c_char_p

# The arguments of the functions that return an error.
FALLIBLE: dict[str, list[type]] = {
    "array_create": [_handle, POINTER(Tensor), _place],
    "array_read": [_handle, c_void_p, POINTER(Tensor)],
    "cache_append": [_handle, _handle],
    "cache_create": [_handle, _handle, _place],
    "cache_describe": [_handle, _place],
    "cache_export": [_handle, _place],
    "cache_fork": [_handle, _place],
    "cache_load": [_handle, POINTER(Storage), _place],
    "cache_save": [_handle, POINTER(Storage)],
    "cache_truncate": [_handle, c_size_t],
    "decoder_create": [_handle, _handle, _place],
    "decoder_describe": [_handle, _place],
    "decoder_fork": [_handle, _place],
    "decoder_load": [_handle, POINTER(Storage), _place],
    "decoder_poll": [_handle, POINTER(c_int64)],
    "decoder_push": [_handle, POINTER(Tensor)],
    "decoder_reset": [_handle],
    "decoder_save": [_handle, POINTER(Storage)],
    "decoder_take": [_handle, POINTER(Frames)],
    "encoder_create": [_handle, _handle, _place],
    "encoder_describe": [_handle, _place],
    "encoder_finish": [_handle],
    "encoder_fork": [_handle, _place],
    "encoder_load": [_handle, POINTER(Storage), _place],
    "encoder_push": [_handle, POINTER(Pixels)],
    "encoder_reset": [_handle],
    "encoder_save": [_handle, POINTER(Storage)],
    "encoder_take": [_handle, c_int32, _place],
    "model_derive": [_handle, _handle, _place],
    "model_describe": [_handle, _place],
    "model_load": [_handle, _text, _handle, _place],
    "model_pack": [_handle, _text, _handle, _text],
    "model_run": [_handle, _text, _handle, _place],
    "options_append_map": [_handle, _text, _handle],
    "options_create": [_place],
    "options_get_json": [_handle, _text, POINTER(_text)],
    "options_get_tensor": [_handle, _text, POINTER(Tensor)],
    "options_set_bool": [_handle, _text, c_int32],
    "options_set_bytes": [_handle, _text, c_void_p, c_size_t],
    "options_set_cache": [_handle, _text, _handle],
    "options_set_float": [_handle, _text, c_double],
    "options_set_int": [_handle, _text, c_int64],
    "options_set_json": [_handle, _text, _text],
    "options_set_map": [_handle, _text, _handle],
    "options_set_string": [_handle, _text, _text],
    "options_set_tensor": [_handle, _text, POINTER(Tensor)],
    "player_create": [_handle, _handle, _handle, _place],
    "player_describe": [_handle, _place],
    "player_input": [_handle, POINTER(Pixels)],
    "player_snapshot": [_handle, c_int64, _place],
    "player_steer": [_handle, _handle, POINTER(c_int64)],
    "player_take": [_handle, POINTER(PlayerFrame)],
    "player_wait": [_handle, c_double],
    "probe": [_handle, _place],
    "ranks_id": [_text],
    "runtime_create": [_handle, POINTER(Callbacks), _place],
    "runtime_describe": [_handle, _place],
    "sampler_create": [_handle, _text, _handle, _place],
    "sampler_describe": [_handle, _place],
    "sampler_fork": [_handle, _place],
    "sampler_fork_cache": [_handle, _text, _place],
    "sampler_load": [_handle, POINTER(Storage), _place],
    "sampler_poll": [_handle, POINTER(c_int32)],
    "sampler_read": [_handle, _text, c_int32, POINTER(Tensor)],
    "sampler_reset": [_handle],
    "sampler_save": [_handle, POINTER(Storage)],
    "sampler_step": [_handle, POINTER(Step)],
    "sampler_step_batch": [POINTER(_handle), c_size_t, POINTER(Step), _place],
    "sampler_update": [_handle, _handle],
    "sampler_wait": [_handle],
}

# The result and the arguments of the others.
INFALLIBLE: dict[str, tuple[type | None, list[type]]] = {
    "error_code": (c_int32, [_handle]),
    "error_message": (_text, [_handle]),
    "decoder_cancel": (None, [_handle]),
    "encoder_cancel": (None, [_handle]),
    "sampler_cancel": (None, [_handle]),
    "version": (_text, []),
    **{
        f"{kind}_release": (None, [_handle])
        for kind in ("array", "cache", "decoder", "encoder", "error", "model", "options", "player", "runtime", "sampler")
    },
}
