import json
import signal
import sys
from typing import NamedTuple

import numpy as np
import pytest

from paramhub._cli import main


class Outcome(NamedTuple):
    out: str
    err: str

    @property
    def figures(self):
        return json.loads(self.out)

    @property
    def numbers(self):
        return np.array(self.out.split(), float)


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs a command in this process and in an empty folder. With `fails`, its message is the outcome's `err`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["paramhub", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as ended:
            main()
        signal.signal(signal.SIGTERM, handler)
        out, err = capfd.readouterr()
        assert bool(ended.value.code) == fails, (ended.value.code, err)
        return Outcome(out, ended.value.code if isinstance(ended.value.code, str) else err)

    return run
