import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "".join((DOCS / f"{page}.md").read_text() for page in ("deployment", "ray", "spark", "by-hand"))


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Works in a folder that has each Python block of the pages on deployment, under the name in its first line."""
    for block in re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL):
        (tmp_path / re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("PARAMHUB_ADDRESS", "PARAMHUB_TOKEN", "PARAMHUB_TLS_CA", "RANK"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path
