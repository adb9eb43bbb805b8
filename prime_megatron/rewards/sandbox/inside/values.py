"""Copies values between a test script and a solution as JSON, so that only data crosses, and never behaviour.

A message is a flat table of objects that refer to each other by position, which suits long linked lists and cycles. A
reply's table begins with the objects of its request, so a solution's changes to its arguments reach the script's own.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any

# Subclasses come before their bases, and an object travels as the first kind that it is an instance of.
_MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, defaultdict, dict)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, deque, set, bytearray)}
_FROZEN = {kind.__name__: kind for kind in (tuple, frozenset, bytes)}
_NUMBERS = {kind.__name__: kind for kind in (complex, Fraction, Decimal)}
_KINDS: dict[str, Any] = {**_MAPPINGS, **_COLLECTIONS, **_FROZEN, **_NUMBERS, "range": range, "slice": slice}


class Codec:
    """`classes` are the preamble's, such as ListNode, which both sides have. Their instances travel as attributes.

    Any other object stays where it is: `export` gives a handle for it, and `resolve` turns a handle into an object.
    """

    def __init__(
        self, classes: Mapping[str, type], export: Callable[[Any], Any], resolve: Callable[[Any], Any]
    ) -> None:
        self._classes = classes
        self._export = export
        self._resolve = resolve

    def encode(self, value: Any, known: Iterable[Any] = ()) -> tuple[list[Any], list[Any]]:
        """The message, and the objects of its table. `known` are those of the request that this answers."""
        objects = list(known)
        positions = {id(item): position for position, item in enumerate(objects)}

        def refer(item: Any) -> Any:
            if type(item).__module__ == "numpy" and hasattr(item, "tolist"):
                item = item.tolist()
            if item is None or isinstance(item, int | float | str):
                return item
            if id(item) not in positions:
                positions[id(item)] = len(objects)
                objects.append(item)
            return [positions[id(item)]]

        root, table = refer(value), []
        for item in objects:  # which grows on the way
            kind, parts = self._take_apart(item)
            table.append([kind, [refer(part) for part in parts]])
        return [root, table], objects

    def _take_apart(self, item: Any) -> tuple[str, Iterable[Any]]:
        name = type(item).__name__
        # By name, as solutions often repeat the definition of ListNode.
        if name in self._classes and hasattr(item, "__dict__"):
            return f"class {name}", chain.from_iterable(vars(item).items())
        for name, kind in _KINDS.items():
            if isinstance(item, kind):
                if name in _MAPPINGS:
                    return name, chain.from_iterable(item.items())
                if kind in (range, slice):
                    return name, (item.start, item.stop, item.step)
                return name, [str(item)] if name in _NUMBERS else item
        return "handle", [self._export(item)]

    def decode(self, message: list[Any], known: Iterable[Any] = ()) -> tuple[Any, list[Any]]:
        """The value, and the objects of the table. `known` are refilled in place."""
        root, table = message
        objects = dict(enumerate(known))

        def fetch(reference: Any) -> Any:
            if not isinstance(reference, list):
                return reference
            (position,) = reference
            if position not in objects:
                kind, parts = table[position]
                objects[position] = self._create(kind, map(fetch, parts))
            return objects[position]

        for position, (kind, parts) in enumerate(table):
            self._fill(fetch([position]), kind, [fetch(part) for part in parts])
        return fetch(root), [objects[position] for position in range(len(table))]

    def _create(self, kind: str, parts: Iterable[Any]) -> Any:
        """Immutable objects whole; the others empty, since they may be part of a cycle."""
        if kind.startswith("class "):
            return object.__new__(self._classes[kind.removeprefix("class ")])
        if kind == "handle":
            return self._resolve(*parts)
        if kind in _MAPPINGS or kind in _COLLECTIONS:
            return _KINDS[kind]()
        return _KINDS[kind](parts) if kind in _FROZEN else _KINDS[kind](*parts)

    def _fill(self, target: Any, kind: str, parts: list[Any]) -> None:
        if kind.startswith("class ") and type(target).__name__ in self._classes:
            target = vars(target)
        elif kind not in _MAPPINGS and kind not in _COLLECTIONS:
            return
        elif not isinstance(target, _KINDS[kind]):
            raise ValueError(f"an argument came back as a {kind}")
        target.clear()
        if isinstance(target, dict):
            for key, value in zip(parts[::2], parts[1::2], strict=True):
                target[key] = value
        elif isinstance(target, set):
            target.update(parts)
        else:
            target.extend(parts)
