"""Prints the Python package's `_schemas.py` from the schemas of the plugins beside a `rillet` program, which is the argument."""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

Schema = dict[str, Any]

PREFACE = '''"""The options of the bundled families, for type checkers. `make reference` generates this from their schemas."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import numpy as np

if TYPE_CHECKING:
    from ._cache import Cache

Bool: TypeAlias = "bool | np.bool_"
Int: TypeAlias = "int | np.integer[Any]"
Float: TypeAlias = "float | Int | np.floating[Any]"
String: TypeAlias = "str | os.PathLike[str]"
List: TypeAlias = Sequence[Any]
Map: TypeAlias = Mapping[str, Any]
# Any array library's array, a Pillow image or a path.
Tensor: TypeAlias = object
CacheHandle: TypeAlias = "Cache"'''
TYPES = {"cache": "CacheHandle", "bytes": "bytes"}
VIDEO_TASKS = "stream", "generate", "video"


def typed_dict(name: str, schemas: Iterable[Schema | None], named: Iterable[str] = ()) -> str:
    """Every option of any of the schemas, but for those that the method has as `named` parameters."""
    types: dict[str, set[str]] = {}
    for schema in schemas:
        for option, spec in (schema or {}).items():
            types.setdefault(option, set()).add(TYPES.get(spec["type"], spec["type"].title()))
    fields = [f"    {option}: {' | '.join([*sorted(types[option]), 'None'])}" for option in sorted(types.keys() - {*named})]
    return "\n".join([f"class {name}(TypedDict, total=False):", *fields])


def main() -> None:
    probe = json.loads(subprocess.check_output([sys.argv[1], "doctor", "--json"]))
    families = probe["families"].values()
    tasks = [(name, task) for family in families for name, task in family["tasks"].items()]

    def of_tasks(*names: str) -> Iterator[Schema | None]:
        return (task.get("options") for name, task in tasks if name in names)

    def of_kind(kind: str, section: str = "options") -> Iterator[Schema | None]:
        return (task.get(section) for _, task in tasks if task["kind"] == kind)

    loading = [family["load"] for family in families]
    print(
        PREFACE,
        typed_dict("RuntimeOptions", [probe["runtime_options"]]),
        typed_dict("LoadOptions", loading),
        "class RuntimeAndLoadOptions(RuntimeOptions, LoadOptions):\n    pass",
        typed_dict("DeriveOptions", (family.get("derive") for family in families)),
        typed_dict("SamplerOptions", of_kind("sampler")),
        typed_dict("Updates", of_kind("sampler", "updates")),
        typed_dict("VideoOptions", of_tasks(*VIDEO_TASKS), ["prompt"]),
        typed_dict("PlayerOptions", of_tasks("stream"), ["prompt", *probe["player_options"]]),
        typed_dict("ImageOptions", of_tasks("image", *VIDEO_TASKS), ["prompt"]),
        typed_dict("TextOptions", of_tasks("text"), ["prompt"]),
        typed_dict("DecoderOptions", of_kind("decoder")),
        typed_dict("EncoderOptions", of_kind("encoder")),
        typed_dict("CacheOptions", of_kind("cache")),
        typed_dict("CacheUpdates", of_kind("cache", "updates")),
        sep="\n\n\n",
    )


if __name__ == "__main__":
    main()
