"""The README's and the docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import paramhub as ph

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# tests/deploy runs the examples of deployment.md, which need Ray and Spark.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page.stem != "deployment"], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_links_and_named_files_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
        for file in re.findall(r"(?<![\w/])(?:src|tests|tools|examples|benchmarks|_\w+)/[\w/]+\.py", page.read_text()):
            assert (ROOT / file).exists() or (ROOT / "src" / "paramhub" / file).exists(), (page.name, file)


def test_every_public_name_has_a_docstring():
    for module in (ph, ph.rules, ph.init, ph.functions):
        for public in (getattr(module, name) for name in module.__all__):
            assert public.__doc__, public
            members = vars(public).items() if isinstance(public, type) else ()
            for name, member in members:
                assert (
                    name.startswith("_") or not (callable(member) or isinstance(member, property)) or member.__doc__
                ), name
