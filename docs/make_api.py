"""Write the API reference from the docstrings: `python docs/make_api.py`."""

import inspect
import itertools
import re
from pathlib import Path

import cluster_infer
import gan
import gan.plots

INTRODUCTION = """# API reference

Every public name, by module. `help(name)` gives its arguments, shapes and units.
`python docs/make_api.py` writes this page from the docstrings.
"""


def describe(name: str, thing: object) -> str:
    if not callable(thing):
        return f"| `{name}` | `{thing!r}` |"
    summary = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    summary = re.sub(r":\w+:`", "`", summary).replace("``", "`").replace("|", r"\|")
    if inspect.isclass(thing):
        return f"| `{name}` | {summary} |"
    parameters = inspect.signature(thing).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    return f"| `{name}({', '.join(needed + ['…'] * (len(needed) < len(parameters)))})` | {summary} |"


def page() -> str:
    lines = [INTRODUCTION]
    for package in (cluster_infer, gan, gan.plots):
        things = {name: getattr(package, name) for name in package.__all__ if name != "plots"}

        def part(name: str, things: dict = things) -> str:
            return (getattr(things[name], "__module__", None) or ".constants").split(".")[1]

        lines.append(f"## `{package.__name__}`\n")
        for group, names in itertools.groupby(sorted(things, key=lambda name: (part(name), name)), part):
            lines += [f"| {group} | |", "|---|---|", *(describe(name, things[name]) for name in names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
