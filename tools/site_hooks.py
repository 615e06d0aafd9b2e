"""What MkDocs needs beyond mkdocs.yml: pages for the examples and the commands, and the signatures that users see."""

import importlib
import inspect
import operator
import re
import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import griffe
import typer
from mkdocs.structure.files import File, InclusionLevel

from paramhub._cli import app

ROOT = Path(__file__).parents[1]
EXAMPLE_LINK = re.compile(r"\]\(\.\./((?:\.\./)*examples/[^)]+)\)")
PRIVATE_CONSTANT = re.compile(r"(_|limits\.)[A-Z_]+")
LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml", "": "dockerfile"}
# Users get these from calls, so their constructors are private.
NOT_CONSTRUCTED = {"Worker", "Table", "Tensor", "Stats", "Model", "Tasks", "Batches", "Follower", "WorkerFailed"}


def on_files(files, config):
    """Gives each example a page, since the site has no other way to reach the repository."""
    for path in sorted((ROOT / "examples").rglob("*")):
        if path.is_file() and path.suffix in LANGUAGES:
            name = path.relative_to(ROOT)
            content = f"# {name}\n\n```{LANGUAGES[path.suffix]}\n{path.read_text()}```\n"
            files.append(File.generated(config, f"{name}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, **_):
    return EXAMPLE_LINK.sub(r"](\1.md)", markdown).replace("<!-- commands -->", "\n\n".join(command_entries()))


def command_entries():
    for name, command in typer.main.get_command(app).commands.items():
        text, _, examples = inspect.cleandoc(command.help).partition("\b\nExample:\n")
        yield f"## paramhub {name}"
        yield text.strip()
        if examples:
            yield f"```sh\n{textwrap.dedent(examples)}\n```"
        annotations = get_type_hints(inspect.unwrap(command.callback))
        rows = [option_row(name, option, annotations[option.name]) for option in command.params]
        yield "\n".join(["| Argument | Meaning | Default |", "|---|---|---|", *rows])


def option_row(command, option, annotation):
    if not option.help:
        raise ValueError(f"{option.name} of paramhub {command} has no help")
    meaning, _, default = option.help.removesuffix("]").partition("[default: ")
    if option.param_type_name == "argument":
        usage = (option.metavar or option.name.upper()) + ("" if option.nargs == 1 else "...")
    else:
        usage = f"{option.opts[0]} {option.metavar or '|'.join(choices(annotation))}".strip()
    if option.required:
        default = "required"
    elif option.default is not None and option.default is not False:
        default = f"`{option.default}`"
    meaning = meaning.strip().replace("|", "\\|")
    default = (default or (f"`${option.envvar}`" if option.envvar else "")).replace("|", "\\|")
    return f"| `{usage}` | {meaning} | {default} |"


def choices(annotation):
    """The values of a `Literal`, also inside an optional type."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


class Signatures(griffe.Extension):
    def on_function_instance(self, func, **_):
        """The servers give a rule its first four arguments, and a function its first two."""
        if func.decorators and (given := {"paramhub.rules": 4, "paramhub.functions": 2}.get(func.module.path)):
            func.parameters = griffe.Parameters(*list(func.parameters)[given:])
        for parameter in func.parameters:  # A default that is a private constant is shown by its value.
            if PRIVATE_CONSTANT.fullmatch(source := str(parameter.default)):
                parameter.default = repr(operator.attrgetter(source)(importlib.import_module(func.module.path)))

    def on_class_members(self, cls, **_):
        if cls.name in NOT_CONSTRUCTED or cls.module.name == "models":
            cls.members.pop("__init__", None)
        elif "Struct" in map(str, cls.bases) and cls.docstring and "Args:" in cls.docstring.value:
            fields = [each for each in cls.attributes.values() if each.annotation]
            kind = griffe.ParameterKind.positional_or_keyword
            parameters = [griffe.Parameter(each.name, default=each.value, kind=kind) for each in fields]
            self_ = griffe.Parameter("self", kind=kind)
            cls.set_member("__init__", griffe.Function("__init__", parameters=griffe.Parameters(self_, *parameters)))
