"""Prints docs/options.md from the schemas of the plugins beside a `rillet` program, which is the argument."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

PREFACE = """# Options

Give an option as `--set NAME=VALUE` to a command, as a keyword argument in Python, or through `rillet_options` in C. A model's
files may change the defaults below, and `rillet info MODEL` prints the ones in force. `make reference` generates this page from
the schemas."""
SHARED = "The core defines these options for every family. Each family's section says which of them it takes."
CORE = json.loads((Path(__file__).parents[1] / "src/schema.json").read_text())
# A family either has `parts` of its own, or none.
SHARED_LOAD = {name: option for name, option in CORE["load"].items() if name != "parts"} | CORE["adapters"]


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "&lt;") for cell in cells) + " |"


def kind(option: Schema) -> str:
    if "choices" in option:
        return ", ".join(f"`{choice}`" for choice in option["choices"])
    if "items" in option:
        return f"list of {kind(option['items'])}"
    limits = [f"{word} {option[key]:.12g}" for key, word in (("min", "from"), ("max", "up to")) if key in option]
    return " ".join([option["type"], *limits])


def rows(options: Schema, parent: str = "") -> Iterator[str]:
    for name, option in options.items():
        default = "required" if option.get("required") else ""
        if "default" in option:
            default = f"`{json.dumps(option['default'], ensure_ascii=False)}`"
        role = f" ([role](interfaces.md#roles): `{option['role']}`)" if "role" in option else ""
        yield row(f"`{parent}{name}`", kind(option), default, option.get("help", "") + role)
        yield from rows(option.get("items", option).get("fields", {}), f"{parent}{name}.")


def table(title: str, options: Schema | None) -> Iterator[str]:
    if options:
        yield "\n".join([row(title, "type", "default", "meaning"), row(*["---"] * 4), *rows(options)])


def own_and_shared(title: str, options: Schema | None, shared: Schema, unsupported: list[str]) -> Iterator[str]:
    """The names of the shared options that a family takes here, and a table of its own."""
    taken = {name: option for name, option in (options or {}).items() if name not in unsupported}
    own = {name: option for name, option in taken.items() if option != shared.get(name)}

    def mention(name: str) -> str:
        refused = [f"`{choice}`" for choice in shared[name].get("choices", []) if f"{name}={choice}" in unsupported]
        return f"`{name}` (but not {' or '.join(refused)})" if refused else f"`{name}`"

    if names := [mention(name) for name in taken if name not in own]:
        yield f"[Shared](#shared-options) {title.replace('option', 'options')}: {', '.join(names)}."
    yield from table(title, own)


def family(name: str, schema: Schema) -> Iterator[str]:
    unsupported = schema["unsupported"]
    yield f"## {name}"
    yield from own_and_shared("option of loading", schema["load"], SHARED_LOAD, unsupported)
    yield from own_and_shared("option of deriving", schema.get("derive"), CORE["adapters"], [])
    for title, task in schema["tasks"].items():
        yield f"### {name}: {title}"
        yield f"Of the kind `{task['kind']}`: {task['help']}."
        if task["kind"] in ("decoder", "encoder"):
            yield from own_and_shared("option", task["options"], CORE[task["kind"]], unsupported)
        else:
            yield from table("option", task.get("options"))
        yield from table("update", task.get("updates"))
        if outputs := task.get("outputs"):
            yield "\n".join([row("output", "is"), row("---", "---"), *(row(f"`{key}`", text) for key, text in outputs.items())])


def main() -> None:
    probe = json.loads(subprocess.check_output([sys.argv[1], "doctor", "--json"]))
    families = (part for name, schema in probe["families"].items() for part in family(name, schema))
    runtime = ["## The runtime", *table("option", probe["runtime_options"])]
    runtime += ["## The player", *table("option", probe["player_options"])]
    shared = [*table("option of loading", dict(sorted(SHARED_LOAD.items()))), *table("option of a decoder", CORE["decoder"])]
    shared += table("option of an encoder", CORE["encoder"])
    print(PREFACE, *runtime, "## Shared options", SHARED, *shared, *families, sep="\n\n")


if __name__ == "__main__":
    main()
