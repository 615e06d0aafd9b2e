"""The README's and the docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# tests/deploy runs the examples of the pages on deployment, which are files of their own.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.stem not in ("README", "deployment", "ray", "spark", "by-hand")],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    result = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_readme_has_the_example_that_pytorch_md_starts_with():
    assert examples(ROOT / "README.md") == examples(ROOT / "docs" / "pytorch.md")[:1]


def anchors(page):
    """As GitHub makes them of the headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_and_named_files_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
        for file in re.findall(r"(?<![\w/])(?:src|tests|tools|examples|benchmarks|_\w+)/[\w/]+\.py", page.read_text()):
            assert (ROOT / file).exists() or (ROOT / "src" / "paramhub" / file).exists(), (page.name, file)
