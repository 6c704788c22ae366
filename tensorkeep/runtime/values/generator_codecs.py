"""Codecs for the random generators of Python and NumPy."""

import random
from collections.abc import Iterable
from operator import index
from typing import Any

import numpy as np

from ..table import Codec

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_POSITIONS = {"pos": 624, "buffer_pos": 4}
_SEEDS = "seed_seq"
_SEED_FIELDS = ("entropy", "spawn_key", "pool_size", "n_children_spawned")
# Making a seed sequence takes time with the square of each of these.
_MAX_SEED_BITS = 1 << 16
_MAX_POOL_SIZE = 1024


def _decode_random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _without_arrays(state: Any) -> Any:
    """Lists, which `framework=` and `device=` leave alone."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _check_state(state: Any, key: object = None) -> None:
    """NumPy trusts a generator's state, and would read other memory at a wrong position."""
    if type(state) not in (dict, list, str, int, float):
        raise TypeError(f"its state holds a {type(state).__name__}")
    if isinstance(key, str) and key in _POSITIONS and state not in range(_POSITIONS[key] + 1):
        raise ValueError(f"its {key} is out of range")
    if isinstance(state, dict | list):
        for name, item in state.items() if isinstance(state, dict) else enumerate(state):
            _check_state(item, name)


def _decode_bit_generator(state: Any, seeds: np.random.SeedSequence | None = None) -> Any:
    _check_state(state)
    name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
    bits = getattr(np.random, name)(seeds)
    bits.state = state
    return bits


def _plain_seed(seed: Any) -> Any:
    """NumPy takes integers of any type, and their text, in sequences of any type."""
    is_text = isinstance(seed, str)
    if isinstance(seed, Iterable) and not is_text:
        items = map(_plain_seed, seed)  # Flat seeds alike, and NumPy 2.5 refuses nested ones.
        return [part for item in items for part in (item if type(item) is list else [item])]
    if (4 * len(seed) if is_text else index(seed).bit_length()) > _MAX_SEED_BITS:
        raise ValueError(f"a seed sequence is limited to integers of {_MAX_SEED_BITS:,} bits")
    return str(seed) if is_text else int(seed)


def _plain_seeds(fields: dict[str, Any]) -> dict[str, Any]:
    if index(fields["pool_size"]) > _MAX_POOL_SIZE:
        raise ValueError(f"a seed sequence is limited to a pool_size of {_MAX_POOL_SIZE:,}")
    return {name: _plain_seed(fields[name]) for name in _SEED_FIELDS}


def _encode_generator(generator: np.random.Generator) -> Any:
    bits = generator.bit_generator
    if type(bits).__name__ not in _BIT_GENERATORS:
        raise TypeError(f"its bit generator is none of {', '.join(_BIT_GENERATORS)}")
    tree = _without_arrays(bits.state)
    if type(seeds := bits.seed_seq) is np.random.SeedSequence:  # What `spawn` draws on.
        tree[_SEEDS] = _plain_seeds({name: getattr(seeds, name) for name in _SEED_FIELDS})
    return tree


def _decode_generator(tree: Any) -> np.random.Generator:
    bits = _decode_bit_generator(tree)
    if _SEEDS in tree:
        seeds = np.random.SeedSequence(**_plain_seeds(tree[_SEEDS]))
    else:  # From its state, so that every load and every rank gets the same.
        seeds = np.random.SeedSequence(bits.random_raw(4).tolist())
    return np.random.Generator(_decode_bit_generator(tree, seeds))


def _update_generator(target: Any, tree: Any) -> None:
    bits, loaded = target.bit_generator, _decode_generator(tree).bit_generator
    bits.state = loaded.state
    if _SEEDS in tree:  # `seed_seq` is read-only, so this goes the way that `copy` does.
        bits.__setstate__(loaded.__getstate__())


def _decode_random_state(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(_decode_bit_generator(state))
    generator.set_state(state)
    return generator


GENERATOR_CODECS = (
    Codec(
        random.Random,
        "Random",
        random.Random.getstate,
        _decode_random,
        update=random.Random.setstate,
    ),
    Codec(
        np.random.Generator,
        "numpy.Generator",
        _encode_generator,
        _decode_generator,
        update=_update_generator,
    ),
    Codec(
        np.random.RandomState,
        "numpy.RandomState",
        lambda generator: _without_arrays(generator.get_state(legacy=False)),
        _decode_random_state,
        update=np.random.RandomState.set_state,
    ),
)
