"""Prints docs/options.md from the schemas of the plugins beside a `rillet` program, which is the argument."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

PREFACE = """# Options

Generated from the schemas by `make reference`. A model's files may change the defaults; `rillet info MODEL` prints those in
force."""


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
        yield row(f"`{parent}{name}`", kind(option), default, option.get("help", ""))
        yield from rows(option.get("items", option).get("fields", {}), f"{parent}{name}.")


def table(title: str, options: Schema | None) -> Iterator[str]:
    if options:
        yield "\n".join([row(title, "type", "default", "meaning"), row(*["---"] * 4), *rows(options)])


def family(name: str, schema: Schema) -> Iterator[str]:
    yield f"## {name}"
    yield from table("option of loading", schema["load"])
    yield from table("option of deriving", schema.get("derive"))
    for title, task in schema["tasks"].items():
        yield f"### {name}: {title}"
        yield f"Of the kind `{task['kind']}`: {task['help']}."
        yield from table("option", task.get("options"))
        yield from table("update", task.get("updates"))
        if outputs := task.get("outputs"):
            yield "\n".join([row("output", "is"), row("---", "---"), *(row(f"`{key}`", text) for key, text in outputs.items())])


def main() -> None:
    probe = json.loads(subprocess.check_output([sys.argv[1], "doctor", "--json"]))
    families = (part for name, schema in probe["families"].items() for part in family(name, schema))
    print(PREFACE, "## The runtime", *table("option", probe["runtime_options"]), *families, sep="\n\n")


if __name__ == "__main__":
    main()
