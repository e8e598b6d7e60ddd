"""What a pass is, and what a section of a plan is."""

import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.expr.learnt import LearntTable
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.fingerprints import plain_value, tensors_in
from attnrewrite.patterns.matcher import Pattern
from attnrewrite.patterns.rules import Match, Rule, apply_rules, forget_matching


class Phase(IntEnum):
    """Passes run in this order. Within a phase, they run in the order in which they were given."""

    HEADS = auto()
    GRAPH = auto()
    """Each layer is one attention op over the whole input, with no window and no cache."""
    CHOICE = auto()
    """From here on, a layer may be several attention ops that each have some of its heads."""
    RANKS = auto()
    WINDOW = auto()
    MASK = auto()
    SCORE = auto()
    PRECISION = auto()
    LATENT = auto()
    PACKING = auto()
    WEIGHTS = auto()
    CACHE = auto()
    LOGITS = auto()
    OBSERVE = auto()


@dataclass
class Planning:
    """What a pass or a section may know of the model before any pass has run."""

    model: nn.Module
    found: Program
    """The attention graph, exactly as the model computes it."""
    layers: list[Layer]
    fp8_max: float
    rank: int
    trained_length: int | None
    notes: list[str] = field(default_factory=list)
    passes: list["Pass"] = field(default_factory=list)
    """Those chosen so far, in order."""
    needs_heads: list[str] = field(default_factory=list)
    """What in the plan needs a cache of each head's own keys and values, in words."""
    needs_weights: bool = False
    """The model has none, and with them a section might choose other passes."""

    def warn(self, message: str) -> None:
        self.notes.append(message)
        warnings.warn(message, stacklevel=6)


class Pass:
    """One change to the attention graph. Subclass it, and give it either `apply`, or `pattern` and `rewrite`.

    `class Scale(Pass, name="scale", phase=Phase.GRAPH)` sets the name that reports show and the place in the order.
    Every declaration may be left out, and the default is always the cautious one.
    """

    name: ClassVar[str]
    phase: ClassVar[Phase] = Phase.GRAPH
    exact: ClassVar[bool] = False
    """Whether the logits stay the model's own. `compile` and `verify` hold the pass to that."""
    rounds: ClassVar[bool] = False
    """Whether it rounds to a few bits, which makes the smallest difference between two runs visible."""
    makes: ClassVar[tuple[Any, ...]] = ()
    """The ops of attnrewrite that it may add."""
    pattern: ClassVar[Pattern | None] = None

    def __init_subclass__(cls, name: str | None = None, phase: Phase | None = None) -> None:
        super().__init_subclass__()
        cls.name = name or vars(cls).get("name") or cls.__name__
        cls.phase = cls.phase if phase is None else phase
        if not isinstance(cls.phase, Phase):
            raise PlanError(f"{cls.__name__} has the phase {cls.phase!r}. Use a member of Phase, such as Phase.GRAPH.")
        if "exact" not in vars(cls):
            cls.exact = False  # What held for its parent need not hold for it.

    def apply(self, program: Program) -> None:
        """Change `program`, which is a copy, in place. By default, each match of `pattern` is rewritten."""
        if self.pattern is None:
            raise PlanError("it needs either an apply method, or a pattern and a rewrite method")
        rewritten = apply_rules(program, [Rule(self.name, self.pattern, self.rewrite)])
        _, misses = forget_matching(program)
        if not rewritten:
            nearest = max(misses, key=lambda miss: (miss.declined, miss.ops), default=None)
            raise PlanError("its pattern matches nothing" + (f". Nearest miss: {nearest.reason}" if nearest else ""))

    def rewrite(self, match: Match) -> Node:
        """The node to use in place of the pattern's result."""
        raise PlanError("it has a pattern, and so needs a rewrite method")

    def report(self, layer: Layer) -> str:
        """A few words on what it did to a layer, or nothing."""
        return self.name

    def fingerprint(self) -> Any:
        """JSON that differs whenever the pass would fill a cache differently, or None if it never affects one."""
        return plain_value(self)

    def for_model(self, planning: Planning) -> "Pass":
        """The pass that will run, for one that must first look at the model."""
        return self

    def report_fields(self, layer: Layer) -> dict[str, Any]:
        """The fields of the layer's report that this pass decides."""
        return {}

    def after_call(self, planning: Planning, program: Program) -> None:
        """Runs after each forward call or `generate` of the compiled model."""

    @property
    def exact_tokens(self) -> int:
        """For how many tokens it changes nothing."""
        return FULL if self.exact else 0

    @property
    def most_positions(self) -> int:
        """How many positions the model ever sees under it."""
        return FULL

    @property
    def watched_tensors(self) -> list[Tensor]:
        """Those whose values it was planned with. The compiled model refuses to run once one has changed."""
        return tensors_in(self)

    @property
    def table_parameters(self) -> list[nn.Parameter]:
        """Those that reach attention through `learnt_tables`."""
        return []

    def learnt_tables(self) -> dict[LearntTable, Tensor]:
        """The present values of the tables in its expressions that follow parameters."""
        return {}

    @property
    def is_built_in(self) -> bool:
        """Whether its rewrite is ours, as it is in a subclass of MaskMod that only adds a name."""
        apply = type(self).apply
        return apply is not Pass.apply and apply.__module__.startswith(f"{__package__}.")


class Unreported(Pass):
    """A pass of which the report's line for a layer says nothing."""

    def report(self, layer: Layer) -> str:
        return ""


class Silent(Unreported):
    """A pass that changes no result, and that a saved cache need not know of."""

    def fingerprint(self) -> None:
        return None


SECTIONS: dict[str, type["Section"]] = {}
_KEYS_OF_A_PLAN = ("backend", "fuse", "version", "sections", "load", "save", "to_dict")


class Section:
    """One table of a plan, as a frozen dataclass whose fields are its keys. It checks them, and chooses passes.

    Once `class Own(Section, section="own")` is defined, a plan may have the table [own]. Sections choose their passes
    in the order of their phases.
    """

    section: ClassVar[str]
    phase: ClassVar[Phase]
    paths: ClassVar[tuple[str, ...]] = ()
    """The keys that name files."""
    excludes: ClassVar[tuple[str, ...]] = ()
    """The sections that a plan cannot have beside it."""
    needs_attention: ClassVar[bool] = False
    """A model that has mixers alone then skips it."""

    def __init_subclass__(cls, section: str = "", phase: Phase = Phase.GRAPH) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", section):
            raise PlanError(f'{cls.__name__} needs a name in lower case, as in class Own(Section, section="own")')
        # A notebook's cell may define the same class again.
        if section in _KEYS_OF_A_PLAN or repr(SECTIONS.get(section, cls)) != repr(cls):
            raise PlanError(f"{cls.__name__} cannot be the section [{section}], since that name is taken")
        cls.section = section
        cls.phase = phase
        SECTIONS[section] = cls

    def choose_passes(self, planning: Planning) -> Sequence[Pass]:
        raise PlanError("it needs a choose_passes method")

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith(f"{__package__}.")

    def _check(self, key: str, check: Callable[..., Any], *options: Any) -> None:
        """Check a key, and keep its value in normal form. A key that is None by default may stay so."""
        if (value := getattr(self, key)) is not None or getattr(type(self), key) is not None:
            object.__setattr__(self, key, check(f"{self.section}.{key}", value, *options))
