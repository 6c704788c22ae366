"""OmegaConf's containers, which are stored as plain dicts and lists of what is written in them.

Reading an item the usual way resolves it, and `${oc.env:TOKEN}` would put a secret in a checkpoint.
"""

import sys
from typing import Any


def is_config(value: object) -> bool:
    container = getattr(sys.modules.get("omegaconf.base"), "Container", None)
    return container is not None and container in type(value).__mro__


def as_written(config: object) -> Any:
    """Its plain form, with interpolations and `???` as text."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def assign(config: Any, plain: Any) -> Any:
    """Make `config` hold just `plain`, and return it. It keeps its flags and its declared types.

    Raises `ValueError` for a value that those types forbid.
    """
    omegaconf = sys.modules["omegaconf"]
    own = as_written(config)
    try:
        if isinstance(own, tuple):
            return omegaconf.OmegaConf.create(tuple(plain))
        with omegaconf.flag_override(config, ["readonly", "struct"], [False, False]):
            if isinstance(own, list):
                config.clear()
                config.extend(plain)
                return config
            for key in own.keys() - plain.keys():
                del config[key]
            for key, value in plain.items():
                if type(value) in (dict, list) and type(own.get(key)) is type(value):
                    assign(config[key], value)  # The program may hold on to this part.
                else:
                    config[key] = value
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ValueError(" ".join(str(error).split())) from None
    return config
