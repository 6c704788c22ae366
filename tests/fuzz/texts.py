"""Targets for what people type. A fuzzed URI is only parsed, and a pattern stays in memory."""

import fnmatch
import math

from tensorkeep import filesystem as fs
from tests.fuzz.choices import NUMBERS, Choices
from tests.fuzz.oracle import ROOT, stored
from tests.support.internals import parse_duration, parse_size, redact
from tests.support.internals import uri as uris

_URI_PIECES = [*"/:@?#%&=.~ \\[]\0\n", "://", "a", "S3", "https", "..", "\udc80", "İ", "a" * 2000]
_PATTERN_PIECES = [*"ab/*?[]!-^\\&.", "**", "/", "*", "[!a]", "[a-b]", "[[]", "*a" * 30]
_FILES = dict.fromkeys(["a/a", "a/b/a", "a/[", "ab", "b]", "!", ".a", "a" * 200], b"")
_AMOUNT_PIECES = [*"0159.,_-+e ", "e99", "000", "KiB", "m", "G", "ms", "h", "inf", "nan", "٣", "²"]


def uri(data):
    text = Choices(data).text(_URI_PIECES)
    directory, name = uris.split(text)
    assert "/" not in name
    assert text.startswith(directory)
    assert isinstance(redact(text), str)
    try:
        scheme, parsed = uris.parse(text)
    except ValueError:
        assert not text or "\0" in text
        return False
    assert uris.parse(parsed) == (scheme, parsed)
    assert parsed[len(scheme) :] == text[len(scheme) :]
    assert uris.split(uris.join(parsed, "name"))[1] == "name"
    return True


def glob(data):
    pattern = Choices(data).text(_PATTERN_PIECES, most=6).replace("\0", "")
    parts = pattern.split("/")
    with stored(_FILES):
        found = {match.removeprefix(f"{ROOT}/") for match in fs.glob(f"{ROOT}/{pattern}")}
    if all(parts):
        assert found & _FILES.keys() == {f for f in _FILES if _matches(parts, f.split("/"))}
    return bool(found)


def _matches(parts, names):
    if not parts or not names:
        return not parts and not names
    if parts[0] == "**":
        return any(_matches(parts[1:], names[skip:]) for skip in range(len(names) + 1))
    return fnmatch.fnmatchcase(names[0], parts[0]) and _matches(parts[1:], names[1:])


def amounts(data):
    choices = Choices(data)
    odd = [*NUMBERS, 10**400, -(10**400), 0.5, math.inf, math.nan, None, True, b"1"]
    value = choices.text(_AMOUNT_PIECES, most=6) if choices.below(8) else choices.one_of(odd)
    accepted = False
    for parse, kind in ((parse_size, int), (parse_duration, float)):
        try:
            amount = parse(value)
        except ValueError as error:
            if not str(error).startswith(("must be", "cannot be", "has an unknown unit")):
                raise
        else:
            assert type(amount) is kind
            assert amount >= 0
            accepted = True
    return accepted
