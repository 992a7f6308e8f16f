"""Prints docs/interfaces.md from the definitions that `rillet check-plugin` checks against."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from options_reference import row

Definition = dict[str, Any]

DEFINITIONS = json.loads((Path(__file__).parents[1] / "cli/src/check/interfaces.json").read_text())
SECTIONS = {
    "options": "option",
    "updates": "update",
    "outputs": "output",
    "model": "model's description",
    "description": "own description",
}
PREFACE = """# Task interfaces

A program can drive any family's video, images, text or motion without knowing the family, because a task with one of the
names below has a known interface. The `rillet` commands and the Python package use nothing else, so a third party's family
gets them too.

| a family that has | works with |
| --- | --- |
| `stream` and `decoder` | `rillet video`, `live`, `image`, `serve` and `bench`; the player; Python's `stream` and `image` |
| those and `encoder` | a camera or a video as the input of `rillet video`, `rillet live` and the player |
| `generate` (or `video`) and `decoder` | `rillet video`, `image` and `serve`; Python's `stream` and `image` |
| `image` and `decoder` | `rillet image`, `serve` and `bench`; Python's `image` |
| `text` | `rillet text`, `chat`, `serve` and `bench`; Python's `text` |
| `motion` | `rillet motion` and `bench` |

The smallest video family has a task `stream` with the option `prompt` and the output `latents`, a `decoder`, and `fps` in its
model's description. [examples/plugins/waves](../examples/plugins/waves/waves.c) is such a family, in C.

- A task must have the entries that are marked **must**. It may leave out the others, but one that it has needs the given type and
  meaning. It may add any options of its own, which users set with `--set`.
- `prompt` is the only option that a task may mark `required`.
- A command sends only the options that the user gave, so the family's defaults decide the rest. It refuses a flag whose
  option the task lacks. There are two exceptions, both for `pixel_frames`: `rillet video` asks for the model's usual
  length, and an image from `generate` asks for one frame.
- [`rillet serve`](serve.md#options) passes a client's options on by name, but for those whose names say that they are
  files. So end the name of any such option in `file`, `path`, `folder` or `dir`. If a task has `cache_salt`, the server gives
  each key its own.
- A task's "own description" is what `rillet_sampler_describe`, `rillet_encoder_describe` or `rillet_cache_describe` gives.

`rillet check-plugin` checks a family against [interfaces.json](../cli/src/check/interfaces.json), from which `make reference`
generates this page. A family that breaks an interface still loads, and works through the C API."""
ROLES = """## Roles

Families keep their publishers' option names, so one idea may have several names. A role in the schema says which option it is:

```json
"sampling_steps": {"type": "int", "role": "steps", "default": 4, "help": "denoising steps for each block"}
```

To find a role's option, take the one that is marked with it, or else the unmarked one that is named like it. A task may mark only
one option with each role. A role is no alias: a request always uses the option's own name.

A marked option may also have `"clears": ["NAME"]`. A client that sets the option through its role then gives an empty list
for each `NAME`. That is how `--steps` overrides a model whose defaults list their timesteps."""
MODEL = """## Any model

The commands treat the load options `weights`, `lora`, `config` and any whose name ends in `_file` as paths, which may be
[names on the hub](cli.md#models-from-the-hub). With the load option `preset`, they fetch even a release that the schema's
`releases` refuses. They use these entries of a model's description when they are there."""


def table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(row(*cells) for cells in [columns, ["---"] * len(columns), *rows])


def entries(definition: Definition) -> Iterator[str]:
    rows = [
        [noun, f"`{name}`" + " **must**" * entry.get("must", False), entry["type"], entry["help"]]
        for section, noun in SECTIONS.items()
        for name, entry in definition.get(section, {}).items()
    ]
    if rows:
        yield table(["in", "name", "type", "meaning"], rows)


def interface(definition: Definition) -> Iterator[str]:
    yield "## " + " or ".join(definition["tasks"])
    base = f" It has every entry of `{definition['extends']}`, and these." if "extends" in definition else ""
    yield definition["help"] + base
    yield from entries(definition)
    for name, helper in definition.get("helpers", {}).items():
        yield f"The family may also have the stateless task `{name}`, which {helper['help']}."
        yield from entries(helper)


def plain_table(title: str, definitions: Definition) -> str:
    return table([title, "type", "meaning"], [[f"`{name}`", entry["type"], entry["help"]] for name, entry in definitions.items()])


if __name__ == "__main__":
    interfaces = (part for definition in DEFINITIONS["interfaces"] for part in interface(definition))
    roles, model = plain_table("role", DEFINITIONS["roles"]), plain_table("entry", DEFINITIONS["model"])
    print(PREFACE, ROLES, roles, *interfaces, MODEL, model, sep="\n\n")
