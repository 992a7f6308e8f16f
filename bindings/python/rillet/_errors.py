"""An exception for each `RILLET_ERROR_*` code."""


class Error(Exception):
    """Any failure in rillet."""

    code = 0


class InvalidArgumentError(Error, ValueError):
    """An argument, option or input is wrong. Nothing was changed."""

    code = 1


class NotFoundError(Error, LookupError):
    """A file, library, device or plugin does not exist."""

    code = 2


class BadFileError(Error):
    """A file is damaged, or does not hold what the model needs."""

    code = 3


class UnsupportedError(Error):
    """The request is valid, but this family, device or version cannot do it."""

    code = 4


class OutOfMemoryError(Error, MemoryError):
    """The device, the host or the runtime's budget has too little memory."""

    code = 5


class DeviceError(Error):
    """The CUDA driver or one of its libraries failed."""

    code = 6


class NotFiniteError(Error, ArithmeticError):
    """A result held NaN or an infinity."""

    code = 7


class CancelledError(Error):
    """The call was cancelled. It can be made again, unless its function says otherwise."""

    code = 8


class StateError(Error):
    """The object has finished, failed or been closed, or has not come so far."""

    code = 9


class InternalError(Error):
    """A fault in rillet or in a plugin."""

    code = 10


class RanksError(Error):
    """A rank has failed, left or not answered in time."""

    code = 11


class BusyError(Error):
    """Another thread is using the object. The call can be made again."""

    code = 12


class FullError(Error):
    """The object's queue is full. The call can be made again once something has been taken."""

    code = 13


class IoError(Error, OSError):
    """The system could not read or write a file."""

    code = 14


_KINDS = {kind.code: kind for kind in Error.__subclasses__()}


def from_code(code: int, message: str) -> Error:
    error = _KINDS.get(code, Error)(message)
    error.code = code
    return error
