"""Seeded programs whose steps run one after another, and which fit a small GPU.

A value is named by the number of the step that made it. Sizes count arrays.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.jobs import tasks

GPU = 64
# What may have to stay on the GPU: the values that globals and actors hold, and those
# that have several keys or cannot be pickled.
_MOST = {"outside": GPU // 4 - 1, "inside": GPU // 4 - 1}
_LARGEST_VALUE = 6
_SLACK = 6
_ORDINARY = [kind for kind in tasks.KINDS if not kind.startswith("locked")]


class Name(NamedTuple):
    place: str  # "key", "global" or "actor"
    number: int


class Step(NamedTuple):
    #: "call" returns the result. "key" and "actor" keep it. "forget" drops ``args``.
    action: str
    function: Callable | None
    on: Name | None
    args: tuple

    def __str__(self):
        name = getattr(self.function, "__name__", "")
        return f"{self.action} {name} on {self.on and tuple(self.on)} with {self.args}"


@dataclass(eq=False)
class Family:
    """All the names that lead to one value, or to parts of it."""

    size: int
    names: list[Name] = field(default_factory=list)
    held: str | None = None


class Program:
    def __init__(self, seed, length):
        self.steps, self._families = [], []
        self._random = random.Random(seed)
        while sum(family.size for family in self._families) < 3 * GPU:
            self._make(self._random.choice(["dict", "records", *_ORDINARY]))
        moves = {
            self._change: 8,
            self._read: 4,
            self._alias: 4,
            self._spike: 3,
            self._share: 2,
            self._make_cached: 1,
            self._make_locked: 1,
            self._attach: 1,
            self._fail: 1,
        }
        for move in self._random.choices(list(moves), list(moves.values()), k=length):
            move()
        for family in list(self._families):
            self._forget(family)

    def _add(self, action, function, family, *args):
        on = self._random.choice(family.names) if family else None
        self.steps.append(Step(action, function, on, args))
        return len(self.steps) - 1

    def _number(self):
        return self._random.randrange(1000)

    def _holding(self, *kinds):
        return [family for family in self._families if family.held in kinds]

    def _family(self):
        """Those with several names are few, but the most likely to go wrong."""
        held = self._holding(*_MOST)
        is_held = held and self._random.random() < 0.7
        return self._random.choice(held if is_held else self._families)

    def _hold(self, family, kind):
        """Count a family as staying, and forget others until they all fit."""
        family.held = kind
        while sum(other.size for other in self._holding(kind)) > _MOST[kind]:
            others = [other for other in self._holding(kind) if other is not family]
            self._forget(self._random.choice(others))

    def _forget(self, family):
        self._families.remove(family)
        self.steps += [Step("call", tasks.read, name, ()) for name in family.names]
        self.steps.append(Step("forget", None, None, tuple(family.names)))

    def _make(self, kind, is_cached=False):
        family = Family(tasks.KINDS[kind][0])
        self._families.append(family)
        if is_cached or kind not in _ORDINARY:
            self._hold(family, "outside" if is_cached else "inside")
        function = tasks.make_cached if is_cached else tasks.make
        number = self._add("key", function, None, kind, len(self.steps))
        family.names.append(Name("key", number))
        if is_cached:
            family.names.append(Name("global", number))

    def _make_cached(self):
        self._make(self._random.choice(list(tasks.KINDS)), is_cached=True)

    def _make_locked(self):
        self._make(self._random.choice(["locked", "locked", "locked-host"]))

    def _change(self):
        function = self._random.choice([tasks.add, tasks.overwrite, tasks.note])
        self._add("call", function, self._family(), self._number())

    def _read(self):
        self._add("call", tasks.read, self._family())

    def _fail(self):
        self._add("call", tasks.fail, self._family(), self._number())

    def _attach(self):
        if (family := self._family()).size < _LARGEST_VALUE:
            family.size += 1
            if family.held:
                self._hold(family, family.held)
            self._add("call", tasks.attach, family, self._number())

    def _alias(self):
        family = self._family()
        self._hold(family, family.held or "inside")
        function = self._random.choice([tasks.same, tasks.part, tasks.wrap, tasks.view])
        number = self._add("key", function, family, self._number())
        family.names.append(Name("key", number))

    def _share(self):
        self._hold(family := self._family(), "outside")
        if self._random.random() < 0.5:
            name = Name(
                "global", self._add("call", tasks.keep, family, len(self.steps))
            )
        else:
            name = Name("actor", len(self.steps))
            key = self._random.choice([n for n in family.names if n.place == "key"])
            self.steps.append(Step("actor", None, key, ()))
        family.names.append(name)

    def _spike(self):
        """Ask for nearly all that need not stay, so that even recent values leave."""
        family = self._family()
        staying = sum(other.size for other in {family, *self._holding(*_MOST)})
        count, in_one_piece = GPU - staying - _SLACK, self._random.random() < 0.5
        self._add("call", tasks.spike, family, self._number(), count, in_one_piece)
