"""`subtree=` and `rename=`: a stored tree under other names. Modules' versions follow."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple, TypeAlias

from ..registry import is_runtime
from ..tree import (
    MAPPINGS,
    MAX_DEPTH,
    Node,
    has_tensors,
    has_versions,
    in_codecs_of,
    items_of,
    without_codecs,
)
from ..tree.names import Budget, labels_of, prefix_of

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str]

_NAMES_SHOWN = 8


def subtree(tree: Node, name: str) -> Node:
    """The part that has this name, or `ValueError`. A key may itself hold slashes.

    In a flat dict, `model` stands for the keys that start with `model/`, or else with `model.`.
    """
    for spelling in (name, name.rstrip("/.")):
        for found in _parts_named(tree, spelling):
            return found
    heads = dict.fromkeys(label.partition(".")[0] for label in labels_of(without_codecs(tree)))
    shown = ", ".join(f"{head!r:.60}" for head in list(heads)[:_NAMES_SHOWN])
    hint = f"; its names start with {shown}{', ...' * (len(heads) > _NAMES_SHOWN)}" if heads else ""
    raise ValueError(f"no subtree of it matches {name!r:.200}{hint}")


def _parts_named(node: Node, name: str) -> Iterator[Node]:
    node = without_codecs(node)
    items = list(zip(labels_of(node), items_of(node) or (), strict=True))
    for label, item in items:
        if name == label:
            yield item
        elif name.startswith(f"{label}/"):
            yield from _parts_named(item, name.removeprefix(f"{label}/"))
    for prefix in (f"{name}/", f"{name}."):
        below = [(key.removeprefix(prefix), item) for key, item in items if key.startswith(prefix)]
        if below:
            versions = {
                module[len(prefix) :]: entry
                for module, entry in _versions_in(node).items()
                if f"{module}.".startswith(prefix)
            }
            yield _mapping("dict", [key for key, _ in below], [n for _, n in below], versions)


class _Step(NamedTuple):
    """One step on the way to a leaf: a container, codecs and all, and one of its items."""

    container: Node
    position: int
    label: str


class _Move(NamedTuple):
    old: str
    new: str
    steps: tuple[_Step, ...]
    leaf: Node


class Renaming:
    """A function of a name, or a dict of prefixes, of which the longest that fits applies."""

    def __init__(self, rule: Rename) -> None:
        self.prefixes: dict[str, str] | None = None
        if isinstance(rule, Mapping) and all(isinstance(t, str) for t in (*rule, *rule.values())):
            self.prefixes = dict(rule)
            self._lengths = sorted(set(map(len, rule)), reverse=True)
        elif callable(rule):
            self._function = rule
        else:
            raise TypeError(
                "rename takes a dict of prefixes, such as {'encoder.': 'backbone.'}, or a function "
                "of a name"
            )

    def apply(self, tree: Node) -> tuple[Node, list[str]]:
        """`tree` under the new names, and the prefixes that no name starts with."""
        moves = [
            _Move(name, self.new_name(name), steps, leaf)
            for name, steps, leaf in _leaves(tree, "", (), Budget())
            if steps
        ]
        unmatched = [p for p in self.prefixes or () if not any(m.old.startswith(p) for m in moves)]
        if all(move.old == move.new for move in moves):
            return tree, unmatched
        owners: dict[str, str] = {}
        root = _Branch(moves[0].steps[0].container, "")
        for move in moves:
            if (owner := owners.setdefault(move.new, move.old)) != move.old:
                raise _collision(owner, move.old, move.new)
            root.place(move)
        return root.node(), unmatched

    def new_name(self, name: str) -> str:
        if self.prefixes is None:
            if not isinstance(new := self._function(name), str):
                raise TypeError(f"rename gave {new!r:.100} for {name!r:.200}, and a name is text")
            return new
        for length in self._lengths:
            if (prefix := name[:length]) in self.prefixes:
                return self.prefixes[prefix] + name[length:]
        return name


def _leaves(
    node: Node, name: str, steps: tuple[_Step, ...], budget: Budget
) -> Iterator[tuple[str, tuple[_Step, ...], Node]]:
    """All that is renamed by itself, with its name and the way to it."""
    inner = without_codecs(node)
    if not (items := items_of(inner)) or _is_one_value(node, inner):
        yield name, steps, node
        return
    prefix = prefix_of(name) if steps else ""
    budget.spend(prefix, len(items))
    for position, (label, item) in enumerate(zip(labels_of(inner), items, strict=True)):
        yield from _leaves(item, prefix + label, (*steps, _Step(node, position, label)), budget)


def _is_one_value(node: Node, inner: Node) -> bool:
    """Whether it is a sequence without tensors, or a runtime's own type: a sparse tensor, say."""
    if inner is not node and is_runtime(node[1].partition(".")[0]):
        return True
    return inner[0] not in MAPPINGS and not has_tensors(inner)


class _Branch:
    """A container of the renamed tree. It has the type and codecs of the stored one, `model`."""

    def __init__(self, model: Node, first_name: str) -> None:
        self._model, self._first_name = model, first_name
        self._items: dict[object, tuple[Node, _Branch | _Move]] = {}
        """Each key's node and its item, by something hashable that stands for the key."""
        self._from_state_dicts: list[tuple[_Step, str]] = []

    def place(self, move: _Move) -> None:
        """Put a leaf where its new name leads, starting at this branch."""
        route = _route(move)
        if len(route) > MAX_DEPTH:
            raise ValueError(f"rename nests {move.old!r:.200} deeper than {MAX_DEPTH} levels")
        branch = self
        for depth, (label, like) in enumerate(route):
            key = _key_node(label, like)
            slot = key if type(key) is str else (repr(key),)
            is_last = depth == len(route) - 1
            if slot not in branch._items:
                inner = None if is_last else route[depth + 1][1]
                made = move if is_last else _Branch(inner and inner.container, move.old)
                branch._items[slot] = key, made
            item = branch._items[slot][1]
            if isinstance(item, _Branch) and not is_last:
                branch = item
            elif item is not move:
                other = item._first_name if isinstance(item, _Branch) else item.old
                raise _collision(other, move.old, "/".join(it for it, _ in route[: depth + 1]))
        if has_versions(without_codecs(move.steps[-1].container)):
            branch._from_state_dicts.append((move.steps[-1], route[-1][0]))

    def node(self) -> Node:
        keys = [key for key, _ in self._items.values()]
        items = [
            it.node() if isinstance(it, _Branch) else it.leaf for _, it in self._items.values()
        ]
        tag = "dict" if self._model is None else without_codecs(self._model)[0]
        if tag in MAPPINGS:
            made = _mapping(tag, keys, items, _moved_versions(self._from_state_dicts))
        else:
            numbered = {k[1]: it for k, it in zip(keys, items, strict=True) if type(k) is list}
            if numbered.keys() != set(range(len(items))):
                return ["dict", keys, items]
            made = [tag, [numbered[position] for position in range(len(items))]]
        return in_codecs_of(self._model, made)


def _route(move: _Move) -> list[tuple[str, _Step | None]]:
    """The keys that a new name stands for, each with the old step that it takes the place of.

    A key may hold slashes, so the keys that the name still starts or ends with stay as they are.
    """
    middle, rest = list(move.steps), move.new
    first: list[_Step] = []
    last: list[_Step] = []
    while len(middle) > 1 and rest.startswith(f"{middle[0].label}/"):
        rest = rest[len(middle[0].label) + 1 :]
        first.append(middle.pop(0))
    while len(middle) > 1 and rest.endswith(f"/{middle[-1].label}"):
        rest = rest[: -len(middle[-1].label) - 1]
        last.insert(0, middle.pop())
    labels = [rest] if any("/" in step.label for step in middle) else rest.split("/")
    padding: list[_Step | None] = [None] * len(labels)
    replaced = [*padding, *middle][-len(labels) :]
    return [
        *((step.label, step) for step in first),
        *zip(labels, replaced, strict=True),
        *((step.label, step) for step in last),
    ]


def _key_node(label: str, like: _Step | None) -> Node:
    """A key keeps its type: positions and integers stay integers, if they still read as such."""
    if like is None:
        return label
    container = without_codecs(like.container)
    old = container[1][like.position] if container[0] in MAPPINGS else ["int", like.position]
    if label == like.label:
        return old
    is_integer = type(old) is list and old[0] == "int" and label.isdecimal() and len(label) < 19
    return ["int", int(label)] if is_integer else label


def _collision(first: str, second: str, name: str) -> ValueError:
    return ValueError(f"rename puts both {first!r:.200} and {second!r:.200} at {name!r:.200}")


def _mapping(tag: str, keys: list[Node], items: list[Node], versions: dict[str, Any]) -> Node:
    if versions:
        return ["OrderedDict", keys, [list(versions), list(versions.values())], items]
    return [tag, keys, items]


def _versions_in(node: Node) -> dict[str, Any]:
    return dict(zip(*node[2], strict=True)) if has_versions(node) else {}


def _moved_versions(arrivals: Iterable[tuple[_Step, str]]) -> dict[str, Any]:
    """The versions for a state dict, given where each of its keys comes from and what it is now."""
    by_origin: defaultdict[int, list[tuple[_Step, str]]] = defaultdict(list)
    for step, key in arrivals:
        by_origin[id(step.container)].append((step, key))
    versions: dict[str, Any] = {}
    for pairs in by_origin.values():
        stored = _versions_in(without_codecs(pairs[0][0].container))
        moves = [move for step, key in pairs for move in _module_moves(step.label, key)]
        homes: dict[str, str] = {}
        for _, old, new in sorted(dict.fromkeys(moves), key=lambda move: move[0]):
            homes.setdefault(old, new)
            if old in stored:
                versions.setdefault(new, stored[old])
        for module, entry in stored.items():  # One that has no tensors goes with its parent.
            parent, _, own = module.rpartition(".")
            if module not in homes and parent in homes:
                homes[module] = f"{homes[parent]}.{own}" if homes[parent] else own
                versions.setdefault(homes[module], entry)
    return versions


def _module_moves(old_key: str, new_key: str) -> Iterator[tuple[int, str, str]]:
    """How the modules above a renamed key may have moved: (rank, old, new), the surest lowest."""
    old, new = old_key.split(".")[:-1], new_key.split(".")[:-1]
    same_end = common_length(old[::-1], new[::-1])
    for up in range(same_end + 1):
        yield up, ".".join(old[: len(old) - up]), ".".join(new[: len(new) - up])
    same_start = len(old) if len(old) == len(new) else common_length(old, new)
    for depth in range(min(same_start + 1, len(old) - same_end)):
        yield MAX_DEPTH, ".".join(old[:depth]), ".".join(new[:depth])


def common_length(one: Sequence[str], other: Sequence[str]) -> int:
    """How many items both start with."""
    return sum(takewhile(bool, map(eq, one, other)))
