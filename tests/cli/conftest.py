"""Running the command inside the test's own process."""

import json
from typing import NamedTuple

import pytest

from tests.support.internals import main


class Outcome(NamedTuple):
    status: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))

    @property
    def rows(self):
        """Each line of a table, by its first word."""
        return {words[0]: " ".join(words[1:]) for words in map(str.split, self.lines) if words}

    @property
    def lines(self):
        return self.out.splitlines()


@pytest.fixture
def cli(capsysbinary):
    """Runs a command, which must end with `status`. A failure must be brief, and on stderr."""

    def cli(*arguments, status=0):
        capsysbinary.readouterr()
        actual = main(list(map(str, arguments)))
        out, err = capsysbinary.readouterr()
        outcome = Outcome(actual, out, err.decode())
        assert actual == status, outcome
        if status == 2:
            assert outcome.err.startswith("error: ") and outcome.err.count("\n") <= 2
            assert not out and "traceback" not in outcome.err.lower()
        return outcome

    return cli
