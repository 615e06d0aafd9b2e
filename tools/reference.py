"""Writes docs/reference.md from the docstrings of the public names and the help of the commands.

    python tools/reference.py

It stops at a public name that has no docstring, or an option that has no help.
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

import paramhub as ph
import paramhub.tabular
import paramhub.torch
from paramhub._cli import app
from paramhub._client.batches import Batches
from paramhub._client.follower import Follower, FollowerStatus
from paramhub._client.models import AttachedModel, ReadOnlyModel
from paramhub._client.tasks import Tasks
from paramhub._fit.fit import Fitted
from paramhub._protocol.control import Process, Status
from paramhub._stats.record import TableStats
from paramhub._stats.stats import Series, Span

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
WIDTH = 120

# The order of `paramhub.__all__` on the page. A class is one that calls return, and that `ph` does not export.
TOPICS: dict[str, list[str | type]] = {
    "Clusters": ["Cluster", Status, Process, "BSP", "SSP", "ASP", "Groups", "Checkpoints", "BalanceCheck", "Ray"],
    "Workers": ["connect", "Worker", Tasks, Batches, "fit", Fitted],
    "Tables and tensors": ["Table", "Tensor", "hash_ids", "rule", "function"],
    "Saved and live models": ["load", ReadOnlyModel, "attach", AttachedModel, "follow", Follower, FollowerStatus],
    "Statistics": ["Stats", Series, Span, TableStats],
    "Errors": [
        "Error",
        "WorkerFailed",
        "ClusterLost",
        "AuthenticationError",
        "CheckpointError",
        "OutOfMemory",
        "UnbalancedError",
    ],
}
MODULES = {
    "ph.rules": ph.rules,
    "ph.init": ph.init,
    "ph.functions": ph.functions,
    "paramhub.torch": paramhub.torch,
    "paramhub.tabular": paramhub.tabular,
}
RETURNED = {each for names in TOPICS.values() for each in names if isinstance(each, type)}
# Users get these from calls, so their constructors are private.
NOT_CONSTRUCTED = {*RETURNED, ph.Worker, ph.Table, ph.Tensor, ph.Stats, paramhub.tabular.Model}
OPERATORS = {"__len__": "len({})", "__iter__": "list({})", "__getitem__": "{}[name]", "__contains__": "name in {}"}


class Text(str):
    """A default value that is shown as it is typed."""

    def __repr__(self) -> str:
        return self


def docstring(name: str, public: Any) -> str:
    text = public.__doc__
    if not text or (isinstance(public, type) and text.startswith(f"{public.__name__}(")):  # A dataclass makes one up.
        raise ValueError(f"{name} has no docstring")
    return inspect.cleandoc(text)


def call(name: str, public: Any, method: bool = False) -> str:
    """A call with its defaults. Annotations are left out, as most of them name private types."""
    parameters = list(inspect.signature(public).parameters.values())[method:]
    for number, each in enumerate(parameters):
        shown = Text("..." if each.default is ... else repr(each.default).replace("'", '"'))
        parameters[number] = each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else shown
        )
    return f"{name}{inspect.Signature(parameters)}"


def members(kind: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties, without those of a base class that has an entry of its own."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("paramhub")]
    foreign = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    bases = [kind, *(base for base in ours[1:] if base not in RETURNED)]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        member = inspect.getattr_static(kind, name)
        member = member.__func__ if isinstance(member, classmethod) else member
        if not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        needs_entry = not name.startswith("_") and name not in foreign
        if needs_entry or (member.__doc__ and (name in OPERATORS or not name.startswith("_"))):
            yield name, member


def entry(name: str, public: Any) -> Iterator[str]:
    yield f"### {name}"
    if not (isinstance(public, type) and (public in NOT_CONSTRUCTED or issubclass(public, Exception))):
        lines = textwrap.fill(call(name, public), WIDTH, subsequent_indent="    ", break_on_hyphens=False)
        yield f"```py\n{lines}\n```"
    yield docstring(name, public)
    if not isinstance(public, type):
        return
    instance = re.findall("[A-Z][a-z]*", public.__name__)[-1].lower()
    for attribute, member in members(public):
        if attribute in OPERATORS:
            usage = OPERATORS[attribute].format(instance)
        elif isinstance(member, property):
            usage = f"{instance}.{attribute}"
        else:
            owner = public.__name__ if inspect.ismethod(getattr(public, attribute)) else instance
            usage = call(f"{owner}.{attribute}", member, method=True)
        yield f"**`{usage}`**"
        yield docstring(f"{name}.{attribute}", member)


def module_entries(title: str, module: ModuleType) -> Iterator[str]:
    yield docstring(title, module)
    for name in sorted(module.__all__):
        yield from entry(f"{title}.{name}", getattr(module, name))


def option_row(command: str, option: Any, annotation: Any) -> str:
    if not option.help:
        raise ValueError(f"{option.name} of paramhub {command} has no help")
    meaning, _, default = option.help.removesuffix("]").partition("[default: ")
    value = option.metavar or "|".join(choices(annotation))
    usage = argument_name(option) if option.param_type_name == "argument" else f"{option.opts[0]} {value}".strip()
    if option.required:
        default = "required"
    elif option.default is not None and option.default is not False:
        default = f"`{option.default}`"
    cells = f"`{usage}`", meaning.strip(), default or (f"`${option.envvar}`" if option.envvar else "")
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def choices(annotation: Any) -> list[str]:
    """The values of a `Literal`, also inside an optional type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def argument_name(argument: Any) -> str:
    return (argument.metavar or argument.name.upper()) + ("" if argument.nargs == 1 else "...")


def command_entries() -> Iterator[str]:
    yield "`paramhub COMMAND --help` prints the same. `python -m paramhub` works too."
    for name, command in typer.main.get_command(app).commands.items():
        text, _, examples = inspect.cleandoc(command.help).partition("\b\nExample:\n")
        yield f"### paramhub {name}"
        yield text.strip()
        if examples:
            yield f"```sh\n{textwrap.dedent(examples)}\n```"
        annotations = get_type_hints(inspect.unwrap(command.callback))
        rows = [option_row(name, option, annotations[option.name]) for option in command.params]
        yield "\n".join(["| Argument | Meaning | Default |", "|---|---|---|", *rows])


def page() -> str:
    placed = {each for names in TOPICS.values() for each in names} | {title.removeprefix("ph.") for title in MODULES}
    if missing := set(ph.__all__) - placed:
        raise ValueError(f"add {sorted(missing)} to TOPICS in tools/reference.py")
    sections: dict[str, list[str]] = {}
    for title, names in TOPICS.items():
        named = [
            (f"ph.{each}", getattr(ph, each)) if isinstance(each, str) else (each.__name__, each) for each in names
        ]
        sections[title] = [block for name, public in named for block in entry(name, public)]
    sections |= {title: list(module_entries(title, module)) for title, module in MODULES.items()}
    sections["Commands"] = list(command_entries())
    blocks = [
        "# Reference",
        "<!-- tools/reference.py writes this page from the docstrings. Edit those, and run it. -->",
        "This page has every public name and option, after `import paramhub as ph`. Anything else is private, and may\n"
        "change. A class without a prefix is one that a call returns: use its members, and do not import it. The\n"
        "[guide](guide.md) shows how the parts fit together.",
        "\n".join(f"- [{title}](#{title.lower().replace('.', '').replace(' ', '-')})" for title in sections),
    ]
    for title, entries in sections.items():
        blocks += f"## {title}", *entries
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
