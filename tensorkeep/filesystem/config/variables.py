"""Settings from the environment."""

import os
import re
from collections.abc import Iterator

from ..registry import schemes, spellings_of, table_for
from .options import CORE_OPTIONS, GROUPS, Options, Setting, suggest_option

FILE_VARIABLE = "TENSORKEEP_CONFIG"
_PREFIX = "TENSORKEEP_"


def from_variables(options: Options) -> Iterator[Setting]:
    """Weakest first: other tools' variables, ours for every scheme, ours for this one."""
    for variable, (name, template) in table_for(options.scheme).environment.items():
        if text := text_of(variable):
            yield Setting(name, template.format(text), _source(variable))
    ours = sorted(name for name in os.environ if name.startswith(_PREFIX) and text_of(name))
    ours = [variable for variable in ours if variable != FILE_VARIABLE]
    for variable in ours:
        if variable in _SHARED:
            yield Setting(_SHARED[variable], text_of(variable), _source(variable))
    own = [f"{_variable(scheme)}_" for scheme in spellings_of(options.scheme)]
    for variable in ours:
        if variable in _SHARED:
            continue
        owners = own + [f"{_variable(scheme)}_" for scheme in schemes()]
        owner = max(filter(variable.startswith, owners), key=len, default="")
        if owner in own:
            name = _option_named(variable.removeprefix(owner).lower(), options)
            yield Setting(name, text_of(variable), _source(variable))
        elif not owner:
            _refuse_if_misspelt(variable)


def text_of(variable: str) -> str:
    """Less the spaces, line ends and quotes that some ways of setting a variable leave in."""
    text = os.environ.get(variable, "").strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _variable(name: str) -> str:
    return _PREFIX + re.sub(r"\W", "_", name).upper()


_SHARED = {_variable(name): name for name in CORE_OPTIONS}


def _source(variable: str) -> str:
    return f"the variable {variable}"


def _option_named(words: str, options: Options) -> str:
    by_lower_case = {name.lower(): name for name in options.parsers}
    group, _, field = words.partition("_")
    return by_lower_case.get(words, f"{group}.{field}" if group in GROUPS else words)


def _refuse_if_misspelt(variable: str) -> None:
    """A name far from ours is left alone: it may be the user's own, or an unlisted scheme's."""
    import difflib

    words = variable.removeprefix(_PREFIX).lower()
    group, _, rest = words.partition("_")
    if _variable(rest) in _SHARED:
        return
    fields = {name.rpartition(".")[2]: name for name in CORE_OPTIONS}
    if group in GROUPS or difflib.get_close_matches(group, GROUPS, cutoff=0.75):
        advice = suggest_option(f"{group}.{rest}", CORE_OPTIONS)
    elif words in fields:
        advice = f"did you mean {fields[words]}?"
    elif difflib.get_close_matches(words, ["config", "config_file"], cutoff=0.8):
        advice = f"did you mean {FILE_VARIABLE}?"
    else:
        return
    advice = re.sub(r"\w+\.\w+", lambda option: _variable(option[0]), advice)
    raise ValueError(f"The variable {variable} sets no option; {advice}")
