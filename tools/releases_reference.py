"""Prints docs/releases.md from the table of releases."""

import json
from pathlib import Path
from typing import Any

TABLE = Path(__file__).parent.parent / "plugins/families/releases.json"
HEAD = """# Releases

`make reference` writes this page from [plugins/families/releases.json](../plugins/families/releases.json), which also
decides the presets, the refusals and what is fetched. A name on the hub is enough for `-m`. A file on disk is recognised by its
name (ignoring case and punctuation), its folder, its pipeline's class or its tensors."""


def quoted(words: list[str], pattern: str = "{}") -> list[str]:
    return [f"`{pattern.format(word)}`" for word in words]


def marks(release: dict[str, Any]) -> str:
    patterns = {"files": "{}", "names": "*{}*", "folders": "{}/", "pipelines": "{}", "pipeline_keys": "{}", "tensors": "{}"}
    return ", ".join(mark for key, pattern in patterns.items() for mark in quoted(release.get(key, []), pattern))


def table(title: str, columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    running, refused = [], []
    for release in json.loads(TABLE.read_text())["releases"]:
        row = [release["name"], ", ".join(quoted(release.get("repositories", []))), marks(release)]
        if "refused" in release:
            refused.append([*row, release["refused"]])
            continue
        others = sorted({"/".join(name.split("/")[:2]) for name in release.get("needs", {}).values()})
        running.append([*row, ", ".join(quoted(others)), "".join(quoted([release["preset"]] if "preset" in release else []))])
    columns = ["release", "on the hub", "known by"]
    tables = [
        table("These run", [*columns, "other parts from", "preset"], running),
        table("These are refused", [*columns, "why"], refused),
    ]
    print(HEAD, *tables, sep="\n\n")


if __name__ == "__main__":
    main()
