"""Fails if a module of the core imports against the layers. The argument is the core's `src` folder."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the lowest. A module may import from the modules before it, so those of one layer cannot form a cycle either.
LAYERS = [
    ["platform", "ffi"],
    ["device"],
    ["transport", "weights", "schema", "profile", "loader"],
    ["context"],
    ["collectives"],
    ["attention"],
    ["kv"],
    ["saved"],
    ["host"],
    ["objects"],
    ["player"],
    ["api"],
]
ORDER = [module for layer in LAYERS for module in layer]

TOKEN = re.compile(
    r"""//[^\n]* | /\*.*?\*/                              # comments
    | [bc]?r(?P<fence>\#*)".*?"(?P=fence)                 # raw strings
    | [bc]?"(?:\\.|[^"\\])*" | b?'(?:\\.[^']*|[^'\\])'    # strings and characters
    | (?P<code>\w+ | :: | \S)""",
    re.VERBOSE | re.DOTALL,
)


def paths_at(words: list[str], at: int, prefix: list[str]) -> tuple[list[list[str]], int]:
    """The absolute paths that start at a word, with `{a, b}` groups expanded, and the index of the word after them."""
    if words[at] == "{":
        paths, at = [], at + 1
        while words[at] != "}":
            more, at = paths_at(words, at, prefix)
            paths += more
            while words[at] not in (",", "}"):
                at += 1
            at += words[at] == ","
        return paths, at + 1
    path = {"crate": [], "super": prefix[:-1], "self": prefix}.get(words[at], [*prefix, words[at]])
    return paths_at(words, at + 2, path) if words[at + 1] == "::" else ([path], at + 1)


def imports(text: str, module: list[str]) -> Iterator[tuple[int, list[str]]]:
    """The line and the absolute form of each path that starts with `crate` or `super`, in a `use` or inline."""
    tokens = [token for token in TOKEN.finditer(text) if token["code"]]
    words = [*(token["code"] for token in tokens), ""]
    blocks: list[str | None] = []  # The open braces, each with its name if it is an inline module.
    at = 0
    while at < len(tokens):
        word, is_visibility = words[at], words[at - 2 : at] in (["pub", "("], ["(", "in"])
        if word in ("crate", "super") and not is_visibility and words[at - 1] != "extern":
            line = text.count("\n", 0, tokens[at].start()) + 1
            paths, at = paths_at(words, at, module + [name for name in blocks if name])
            yield from ((line, path) for path in paths)
            continue
        if word == "{":
            blocks.append(words[at - 1] if words[at - 2] == "mod" else None)
        elif word == "}":
            blocks.pop()
        at += 1


def faults(source: Path) -> Iterator[str]:
    for file in sorted(set(source.rglob("*.rs")) - {source / "lib.rs"}):
        module = [part for part in file.relative_to(source).with_suffix("").parts if part != "mod"]
        own = module[0]
        if own not in ORDER:
            yield f"{file}: the module `{own}` is in no layer; add it to LAYERS in {Path(__file__).name}"
            continue
        for line, path in imports(file.read_text(), module):
            if path in ([], ["*"]):
                yield f"{file}:{line}: `{own}` imports the whole crate, which hides what it uses"
            elif path[0] in ORDER[ORDER.index(own) + 1 :]:
                yield f"{file}:{line}: `{own}` imports `{'::'.join(path)}`, which is above it"
    # A name in the crate's root is open to every layer, so it must not come from one.
    for name in re.findall(r"\buse\s+(?:crate::|self::)?(\w+)", (source / "lib.rs").read_text()):
        if name in ORDER:
            yield f"{source / 'lib.rs'}: the root imports from `{name}`, which any layer could then reach"


if __name__ == "__main__":
    found = list(faults(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "src"))
    print(*found or ["layers: ok"], sep="\n")
    sys.exit(bool(found))
