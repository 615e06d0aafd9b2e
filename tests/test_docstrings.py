"""Every public name is in the reference, with a docstring that lists its arguments and whose examples run."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import paramhub as ph
import paramhub.tabular
import paramhub.torch

PAGES = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs" / "reference").glob("*.md"))
LISTED = re.findall(r"^::: (\S+)", PAGES, re.MULTILINE)
WITHOUT_ARGS = re.compile(r".*\.(EmbeddingBag|register_parameter)$")  # These add to another's arguments.
GIVEN_BY_SERVERS = {"rules": 4, "functions": 2}  # the first arguments
NOT_CONSTRUCTED = re.compile(r"paramhub\.(_.*\.[A-Z]\w*|Worker|Table|Tensor|Stats|tabular\.Model)$")


def public_names():
    for name in LISTED:
        public = pkgutil.resolve_name(name)
        yield name, public
        for member in public.__all__ if inspect.ismodule(public) else ():
            yield f"{name}.{member}", getattr(public, member)
        ours = [base for base in getattr(public, "__mro__", ()) if base.__module__.startswith("paramhub")]
        foreign = {member for base in getattr(public, "__mro__", ()) if base not in ours for member in vars(base)}
        for member in dict.fromkeys(member for base in ours for member in vars(base) if not member.startswith("_")):
            value = inspect.getattr_static(public, member)
            is_callable = inspect.isfunction(value) or isinstance(value, property | classmethod)
            if is_callable and (member not in foreign or value.__doc__):
                yield f"{name}.{member}", getattr(public, member)


PUBLIC = dict(public_names())


def test_the_reference_lists_all_that_is_exported():
    for module in ph, paramhub.torch, paramhub.tabular:
        assert {f"{module.__name__}.{name}" for name in module.__all__} <= set(LISTED)


def test_docstrings_list_the_arguments():
    lacking = {}
    for name, public in PUBLIC.items():
        assert public.__doc__, f"{name} has no docstring"
        is_error = isinstance(public, type) and issubclass(public, Exception)
        given = GIVEN_BY_SERVERS.get(name.split(".")[1], 0)
        public = public.function if given and not inspect.ismodule(public) else public
        if callable(public) and not (is_error or WITHOUT_ARGS.match(name) or NOT_CONSTRUCTED.match(name)):
            described = re.findall(r"^    \**(\w+):", inspect.getdoc(public).partition("Args:")[2], re.MULTILINE)
            lacking[name] = set(list(inspect.signature(public).parameters)[given:]) - {"self", *described}
    assert len(lacking) > 50
    assert {name: arguments for name, arguments in lacking.items() if arguments} == {}


def test_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(), {"ph": ph, "torch": torch, **vars(paramhub.torch), "__name__": "__main__"}
    with ph.Cluster(workers=1) as cluster, cluster.connect() as worker:
        for name, text in {each.__doc__: (name, each.__doc__) for name, each in PUBLIC.items()}.values():
            given = names | {"cluster": cluster, "worker": worker}
            runner.run(doctest.DocTestParser().get_doctest(text, given, name, None, None))
    assert runner.tries > 20
    if runner.failures:
        pytest.fail("an example gives another result; see the captured output")
