"""Running the package's `rillet` program, which has the hub's client and the codecs."""

import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import Error, NotFoundError
from ._library import NATIVE

_HUB_PREFIX = "hf://"
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(@.+)?/?", re.ASCII)


def start(*arguments: str | os.PathLike[str], **streams: Any) -> "subprocess.Popen[bytes]":
    """The program is beside the library in a build, and in `../bin` once installed."""
    library = os.environ.get("RILLET_LIBRARY")
    folders = [Path(library).parent, Path(library).parent.parent / "bin"] if library else []
    name = "rillet.exe" if sys.platform == "win32" else "rillet"
    for folder in [*folders, NATIVE / "bin"]:
        if (folder / name).is_file():
            return subprocess.Popen([(folder / name).absolute(), *arguments], **streams)
    raise NotFoundError("the `rillet` program is neither in the package nor beside RILLET_LIBRARY")


def check(process: "subprocess.Popen[bytes]", said: bytes | None, failure: type[Error]) -> None:
    """Logs the warnings of a program that has ended, and raises its error."""
    earlier, _, cause = (said or b"").decode(errors="replace").partition("error: ")
    for warning in re.findall(r"^warning: (.*)", earlier, re.MULTILINE):
        logging.getLogger("rillet").warning("%s", warning)
    if process.returncode:
        raise failure(cause.strip() or f"the `rillet` program failed with the exit code {process.returncode}")


def _names_the_hub(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_names_the_hub, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and value.startswith(_HUB_PREFIX)


def is_hub_name(model: object) -> bool:
    """As for the commands, `OWNER/NAME` is a path if there is a folder `OWNER`."""
    is_bare = isinstance(model, str) and _HUB_NAME.fullmatch(model) and not os.path.exists(model.partition("/")[0])
    return bool(is_bare) or _names_the_hub(model)


def fetch(model: str | os.PathLike[str], options: dict[str, Any]) -> tuple[str | os.PathLike[str], dict[str, Any]]:
    """The model's path and its options of loading, with whatever they name on the hub downloaded."""
    files = {
        name: value
        for name, value in options.items()
        if value is not None and (name in ("weights", "config", "lora", "preset") or name.endswith("_file"))
    }
    if not is_hub_name(model) and not _names_the_hub(files):
        return model, options
    settings = [f"--set={name}={json.dumps(value, default=os.fspath)}" for name, value in files.items()]
    # At a terminal, the program shows its own progress and messages.
    messages = None if sys.stderr is not None and sys.stderr.isatty() else subprocess.PIPE
    arguments = "fetch", "--json", f"--model={os.fspath(model)}", *settings
    with start(*arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages) as process:
        try:
            printed, said = process.communicate()
        finally:
            process.kill()
    check(process, said, NotFoundError)
    found = json.loads(printed)
    return found["path"], options | {name: value for name, value in found["load"].items() if value is not None}
