"""Prints a line for each fact that programs and plugins may rely on. The argument is a built `rillet` program."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator  # type: ignore[import-untyped]

INCLUDE = Path(__file__).parents[1] / "include"
HEADERS = ["rillet.h", "rillet_plugin.h"]
INTEGERS = ["size_t", *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64))]


def unnamed(node: Any) -> Any:
    if isinstance(node, c_ast.TypeDecl):
        node.declname = None
    for child in node:
        unnamed(child)
    return node


def type_of(node: Any) -> str:
    """Without the names of parameters, which are free to change."""
    return str(c_generator.CGenerator().visit(c_ast.Typename(None, [], None, unnamed(node))))


def printing_statements() -> Iterator[str]:
    text = "\n".join((INCLUDE / header).read_text() for header in HEADERS)
    for name in re.findall(r"^#define (RILLET_(?!VERSION)\w+) \S", text, re.MULTILINE):
        yield f'printf("constant {name} = %lld\\n", (long long){name});'
    plain = subprocess.check_output(
        ["cc", "-E", "-P", "-D__attribute__(x)=", "-"], input=re.sub(r"#include .*", "", text), text=True
    )
    for node in CParser().parse("".join(f"typedef int {name};" for name in INTEGERS) + plain).ext[len(INTEGERS) :]:
        fields = getattr(getattr(node.type, "type", None), "decls", None)
        if not fields:
            kind = "type" if isinstance(node, c_ast.Typedef) else "function"
            yield f'puts("{kind} {node.name}: {type_of(node.type)}");'
            continue
        if fields[0].name != "size":
            yield f'printf("size {node.name} = %zu\\n", sizeof({node.name}));'
        else:
            end = f"offsetof({node.name}, {fields[-1].name}) + sizeof((({node.name} *)0)->{fields[-1].name})"
            yield f'_Static_assert({end} == sizeof({node.name}), "a later field would lie in the padding of {node.name}");'
        for field in fields:
            offset = f"offsetof({node.name}, {field.name})"
            yield f'printf("field {node.name}.{field.name} at %zu: {type_of(field.type)}\\n", {offset});'


def header_facts() -> list[str]:
    source = "".join(f"#include <{header}>\n" for header in ["stdio.h", *HEADERS])
    source += "int main(void) {\n" + "\n".join(printing_statements()) + "\n}"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", f"-I{INCLUDE}", "-xc", "-", "-o", f"{folder}/facts"], input=source, text=True, check=True)
        return subprocess.check_output([f"{folder}/facts"], text=True).splitlines()


def option_facts(place: str, options: dict[str, Any] | None) -> Iterator[str]:
    for name, option in (options or {}).items():
        item = option.get("items", option)
        kind = option["type"] + (f" of {item['type']}" if "items" in option else "")
        default = f" = {json.dumps(option['default'])}" if "default" in option else ""
        yield f"option {place}.{name}: {kind}{default}"
        yield from (f"choice {place}.{name}: {choice}" for choice in item.get("choices", []))
        yield from option_facts(f"{place}.{name}", item.get("fields"))


def schema_facts(program: str) -> Iterator[str]:
    probe = json.loads(subprocess.check_output([program, "doctor", "--json"]))
    yield from option_facts("runtime", probe["runtime_options"])
    yield from option_facts("probe", probe["probe_options"])
    for family, schema in probe["families"].items():
        for call in "load", "derive":
            yield from option_facts(f"{family}.{call}", schema.get(call))
        for name, task in schema["tasks"].items():
            yield f"task {family}.{name}: {task['kind']}"
            yield from option_facts(f"{family}.{name}", task.get("options"))
            yield from option_facts(f"{family}.{name}.updates", task.get("updates"))
            yield from (f"output {family}.{name}.{output}" for output in task.get("outputs") or {})


def command_facts(program: str) -> Iterator[str]:
    def help_of(*command: str) -> str:
        return subprocess.check_output([program, *command, "-h"], text=True)

    for command in re.findall(r"^  (?!help)([a-z][\w-]*) ", help_of(), re.MULTILINE):
        for short, long, value in re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <)?", help_of(command), re.MULTILINE):
            yield from (f"flag {command} {name}{' VALUE' if value else ''}" for name in (short, long) if name)


if __name__ == "__main__":
    print(*header_facts(), *schema_facts(sys.argv[1]), *command_facts(sys.argv[1]), sep="\n")
