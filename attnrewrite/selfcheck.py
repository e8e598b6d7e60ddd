"""The last step of `compile`: a short chunked run of the planned graph against the model itself."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from attnrewrite.backends.torch import TorchBackend
from attnrewrite.capture.reachable import Reachable
from attnrewrite.capture.twin import plain_logits, quantised_modules
from attnrewrite.capture.untouched import State, trial_twin
from attnrewrite.devices import product_dtype, without_autocast
from attnrewrite.errors import PlanError, UnsupportedModel
from attnrewrite.ir.nodes import dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.buckets import Buckets
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.planner import Planned
from attnrewrite.runtime.runner import Runner

_LENGTH, _FIRST_CHUNK = 13, 8
_LONGEST_HORIZON = 512
_LEAST_LONGER, _MOST_LONGER, _PART = 288, 1120, 32
_LONGER_PRODUCTS = 2**36
"""The multiplications with weights that the longer input may cost."""


def original_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """From a twin, since some models change themselves as they run."""
    with trial_twin(model) as twin:
        return plain_logits(twin, ids)


def random_ids(runner: Runner, rows: int, length: int) -> Tensor:
    """The same every time. Low ids are left out, since they are often special."""
    known, seeded = runner.id_count, torch.Generator().manual_seed(0)
    ids = torch.randint(min(3, known - 1), known, (rows, length), generator=seeded, device="cpu")
    return ids if runner.padding_id is None else ids - (ids == runner.padding_id).long()


@dataclass
class SelfCheck:
    planned: Planned
    embed: Callable[[Tensor], Tensor] = lambda ids: ids
    """For a graph that takes embeddings."""
    bind: Callable[[Program], Program] = lambda program: program
    """Gives its weights to a graph that was planned without them."""

    def run(self) -> None:
        planned, kept, longest = self.planned, self.planned.kept_tokens, self.planned.program.limit.tokens
        length = planned.horizon or min(_LENGTH, kept, longest)
        starts_exact = all(current.exact_tokens for current in planned.passes)
        is_comparable = starts_exact and length <= min(kept, _LONGEST_HORIZON, longest)
        # Where the plan departs from the model on a short input, the graph is also checked without that part.
        if not is_comparable or kept < _LENGTH:
            self.run_exact_part(_LENGTH)
        if is_comparable:
            self._compare(*self._chunked(planned.program, length))
        elif not self._chunked(planned.program, min(_LENGTH, longest))[1].isfinite().all():
            suspects = "its FP8 scales" if planned.plan.fp8 and not planned.given else "what its passes compute"
            raise PlanError(f"under this plan the logits of a short input are not finite. Check {suspects}.")
        if Reachable(planned.model).has_own_code:
            self._run_longer()

    def _run_longer(self) -> None:
        """Own code may tell that it is being traced, by the length's type or by an error, and take another path."""
        found = self.planned.found
        affordable = _LONGER_PRODUCTS // sum(weight.numel() for weight in self.planned.model.parameters())
        length = min(max(affordable, _LEAST_LONGER), _MOST_LONGER, found.limit.tokens)
        exact = self.bind(
            apply_passes(found, [current for current in self.planned.passes if current.exact_tokens == FULL])
        )
        tokens, got = self._chunked(exact, length)
        with trial_twin(self.planned.model) as twin:
            self._judge(_errors(got, self._own_logits(twin, tokens)), tokens)

    def run_exact_part(self, tokens: int = FULL) -> None:
        """Checks the graph under just those passes that change nothing for this many tokens."""
        passes = [current for current in self.planned.passes if current.exact_tokens >= tokens]
        exact = self.bind(apply_passes(self.planned.found, passes))
        self._compare(*self._chunked(exact, min(_LENGTH, self.planned.found.limit.tokens)))

    def _chunked(self, program: Program, length: int) -> tuple[Tensor, Tensor]:
        """Random tokens, and the graph's logits for them."""
        counters = {name: program.attributes[name].clone() for name in program.counters()}
        runner = Runner(replace(program, attributes=program.attributes | counters), TorchBackend(), Buckets())
        with torch.no_grad(), without_autocast(program.device):
            tokens, cache = self.embed(random_ids(runner, 1, length).to(program.device)), runner.new_cache(1)
        chunks = tokens.tensor_split([cut for cut in (_FIRST_CHUNK, _FIRST_CHUNK + 1) if cut < length], 1)
        logits = torch.cat([runner(chunk, None, cache) for chunk in chunks], 1)
        if program.mixers:  # One that follows the last attention must get every token, even if few logits are wanted.
            logits[:, -1:] = runner(tokens, None, runner.new_cache(1), keep=1)
        return tokens, logits

    def _compare(self, tokens: Tensor, got: Tensor) -> None:
        model = self.planned.model
        with trial_twin(model) as twin:
            first, state = self._own_logits(twin, tokens), State(twin)
            errors = [_errors(got, first), _errors(got, self._own_logits(twin, tokens))]
            if counter := state.first_change(values_only=True):
                raise UnsupportedModel(f"the model keeps state between calls in {counter}, which a graph cannot follow")
            # A trace takes the length to be 2 or more. A model that fails on one token has no result to differ from.
            if tokens.shape[1] != self.planned.horizon:
                with suppress(RuntimeError, IndexError, ValueError, UnsupportedModel):
                    errors.append(_errors(got[:, :1], self._own_logits(twin, tokens[:, :1])))
        self._judge(torch.cat(errors), tokens)

    def _judge(self, errors: Tensor, tokens: Tensor) -> None:
        # In half precision a router can tip either way, which changes single tokens a lot.
        dtypes = (product_dtype(dtype_of(node), tokens.device) for node in self.planned.found.attentions())
        rough = bool(quantised_modules(self.planned.model)) or any(dtype.itemsize < 4 for dtype in dtypes)
        # Even in float32 that happens now and then, so a long input goes by the median of each part.
        parts = max(len(errors) // _PART, 1) if rough or tokens.shape[1] > _LONGEST_HORIZON // 2 else len(errors)
        error, allowed = torch.stack([*map(Tensor.median, errors.tensor_split(parts))]).max(), 0.15 if rough else 2e-3
        if error <= allowed:
            return
        finding = f"on {tokens.shape[1]:,} tokens, the logits differ from the model's by {error:.2g} of their size."
        if claims := [current.name for current in self.planned.given if current.exact]:
            raise PlanError(f"{finding} Either {' or '.join(claims)} is wrong, or it should not be declared exact.")
        raise UnsupportedModel(
            f"{finding} The model keeps state between calls, draws random numbers, treats a single token apart or "
            "behaves differently when traced, or an added rule is wrong."
        )

    def _own_logits(self, twin: nn.Module, tokens: Tensor) -> Tensor:
        with self.planned.whole_weights(), without_autocast(tokens.device):
            return plain_logits(twin, tokens.clone())


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    """For each token that the model gives logits for."""
    got, expected = got[0, -expected.shape[1] :].float(), expected[0].float()
    return torch.div((got - expected).norm(dim=-1), expected.norm(dim=-1).clamp(min=1e-6))
