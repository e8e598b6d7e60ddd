"""Records how a score function makes its tables from parameters, so that they can be made again with a gradient."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from attnrewrite.expr.learnt import LearntTable
from attnrewrite.support.torch_private import schema_of, tree_leaves, tree_map_only


class Recipes:
    def __init__(self) -> None:
        self.tables: dict[int, tuple[Tensor, LearntTable]] = {}
        """By the id of the tensor that the function looked up."""
        self.is_complete = True
        """False once a parameter has decided something that cannot be repeated, such as a Python number."""
        self._steps: dict[int, tuple[Tensor, Any, Any, Any, int]] = {}

    def follows(self, x: Tensor) -> bool:
        return (isinstance(x, nn.Parameter) and x.is_floating_point()) or id(x) in self._steps

    def record(self, op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor], result: Any) -> None:
        is_learnt, results = any(map(self.follows, tensors)), tree_leaves(result)
        if schema_of(op).is_mutable or (is_learnt and not all(isinstance(x, Tensor) for x in results)):
            self.is_complete = False
        elif is_learnt:
            self._steps |= {id(x): (x, op, args, kwargs, at) for at, x in enumerate(results) if not self.follows(x)}

    def table_of(self, x: Tensor) -> LearntTable | None:
        if not self.follows(x) or x.is_meta:
            return None
        if not x.is_floating_point():
            self.is_complete = False
            return None
        if id(x) not in self.tables:
            self.tables[id(x)] = x, LearntTable(x)
        return self.tables[id(x)][1]

    def computed(self) -> dict[LearntTable, Tensor]:
        """From the parameters as they are now."""
        made: dict[int, Tensor] = {}

        def again(x: Tensor) -> Tensor:
            if id(x) in self._steps and id(x) not in made:
                _, op, args, kwargs, at = self._steps[id(x)]
                args, kwargs = tree_map_only(Tensor, again, (args, kwargs))
                made[id(x)] = tree_leaves(op(*args, **kwargs))[at]
            return made.get(id(x), x)

        return {table: again(x).flatten() for x, table in self.tables.values()}
