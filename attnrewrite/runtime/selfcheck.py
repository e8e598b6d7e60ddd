"""The last step of `compile`: a short chunked run of the kernels that will run, against the model itself."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from attnrewrite.backends.torch import TorchBackend
from attnrewrite.capture.reachable import Reachable
from attnrewrite.capture.shallow_copy import plain_logits, quantised_modules
from attnrewrite.capture.untouched import ModuleState, trial_copy
from attnrewrite.errors import BackendUnavailable, PlanError, UnsupportedModel
from attnrewrite.ir.codecs import FP8_MAX
from attnrewrite.ir.nodes import dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.buckets import Buckets
from attnrewrite.passes.pipeline import apply_passes
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.runner import Runner
from attnrewrite.support.devices import product_dtype, without_autocast

_LENGTH = 23
_CUTS = (17, 18, 19, 20)
"""A row too wide for a kernel that decodes, three steps of which the last is replayed, and a chunk with a past."""
_KINDS = _CUTS[0], _CUTS[-1]
_SHORTEST = 8
_LARGEST_CACHE = 2**14
_LONGEST_FIXED = 512
_LEAST_LONGER, _MOST_LONGER, _PART = 288, 1120, 32
_LONGER_PRODUCTS = 2**36
"""The multiplications with weights that the longer input may cost."""


def original_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """From a copy, since some models change themselves as they run."""
    with trial_copy(model) as clone:
        return plain_logits(clone, ids)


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
    runner: Runner | None = None
    """The one that will run. Without it, the graph is checked in plain torch."""
    _has_clipped: bool = False

    def run(self) -> None:
        planned, program = self.planned, self.planned.program
        length = planned.fixed_length or min(_LENGTH, program.limit.tokens)
        is_comparable = length <= min(_LONGEST_FIXED, program.limit.tokens, *(x.exact_tokens for x in planned.passes))
        length = length if is_comparable else min(_LENGTH, program.limit.tokens)
        tokens, got = self._chunked(program, length, runner=self.runner)
        # Where the plan departs from the model on a short input, the graph is checked without that part.
        if is_comparable:
            self._compare(tokens, got, lambda: self._check_kernels(tokens, got))
        else:
            self.run_exact_part(min(max(planned.kept_tokens, _SHORTEST), _LENGTH))
            got = self._check_kernels(tokens, got)
            if (kept := planned.exact_tokens) > 1:  # A small cache must agree with the model until it is full.
                self._compare(tokens[:, :kept], got[:, :kept])
        if Reachable(planned.model).has_own_code:
            self._run_longer()

    def run_exact_part(self, tokens: int = FULL) -> None:
        """Checks the graph under just those passes that change nothing for this many tokens."""
        length = min(_LENGTH, tokens, self.planned.found.limit.tokens)
        self._compare(*self._chunked(self._exact_part(tokens), length, _CUTS[:2]))

    def run_each_kind_of_step(self) -> None:
        self._chunked(self.planned.program, min(_CUTS[1], self.planned.program.limit.tokens), runner=self.runner)

    def _exact_part(self, tokens: int = FULL) -> Program:
        passes = [current for current in self.planned.passes if current.exact_tokens >= tokens]
        return apply_passes(self.planned.found, passes)

    def _run_longer(self) -> None:
        """Own code may tell that it is being traced, by the length's type or by an error, and take another path."""
        affordable = _LONGER_PRODUCTS // sum(weight.numel() for weight in self.planned.model.parameters())
        length = min(max(affordable, _LEAST_LONGER), _MOST_LONGER, self.planned.found.limit.tokens)
        tokens, got = self._chunked(self._exact_part(), length, ())
        with trial_copy(self.planned.model) as clone:
            self._refuse_if_far(_errors(got, self._own_logits(clone, tokens)), tokens)

    def _chunked(
        self, program: Program, length: int, cuts: Sequence[int] = _CUTS, runner: Runner | None = None
    ) -> tuple[Tensor, Tensor]:
        """Random tokens, and the graph's logits for them."""
        is_fused = runner is not None and self.planned.fusion is not None and self.planned.fusion.is_on
        runner = copy.copy(runner) if runner else Runner(program, TorchBackend(builds=False), Buckets())
        # The plan's own buckets give shapes that will be needed anyway, but a check must not take a huge cache.
        own = runner.layout.buckets
        buckets = own if length <= (own.max_length or own.round_up(length)) <= _LARGEST_CACHE else Buckets()
        evictor = runner.layout.evictor and runner.layout.evictor.keeping_the_newest()
        runner.layout = replace(runner.layout, buckets=buckets, spares=[], evictor=evictor)
        runner.shapes, runner.ranks = set(), {}
        with torch.no_grad(), without_autocast(program.device), program.counters_restored():
            tokens, cache = self.embed(random_ids(runner, 1, length).to(program.device)), runner.new_cache(1)
            chunks = tokens.tensor_split(sorted({min(cut, length - 1) for cut in cuts} - {0}), 1)
            logits = torch.cat([runner(chunk, None, cache) for chunk in chunks], 1)
            self._has_clipped |= (clipped := program.clip_counter()) is not None and bool(clipped)
            # For few logits there are other kernels, and a mixer after the last attention must still get every token.
            if is_fused or program.mixers:
                logits[0, -1:] = runner.logits(tokens[0], keep=1)
        return tokens, logits

    def _check_kernels(self, tokens: Tensor, got: Tensor) -> Tensor:
        """Against the same graph in plain torch, whose logits it returns."""
        planned, runner = self.planned, self.runner
        # Gaudi 2 clips a value at a smaller number than torch does, which makes the two differ by any amount.
        is_comparable = runner is not None and not (self._has_clipped and runner.backend.fp8_max < FP8_MAX)
        expected = self._chunked(planned.program, tokens.shape[1], ())[1] if runner else got
        if not expected.isfinite().all():
            suspects = "its FP8 scales" if planned.plan.fp8 and not planned.given else "what its passes compute"
            raise PlanError(f"under this plan the logits of a short input are not finite. Check {suspects}.")
        if runner and is_comparable and (error := self._excess(_errors(got, expected), planned.rounds, _KINDS)):
            raise BackendUnavailable(
                f"on this machine the {runner.backend.name} backend's kernels give logits that are off by {error:.2g} "
                'of their size. `attnrewrite verify` finds the layer. Use backend = "torch" and fuse = false.'
            )
        return expected

    def _compare(self, tokens: Tensor, got: Tensor, if_far: Callable[[], object] = lambda: None) -> None:
        with trial_copy(self.planned.model) as clone:
            first, state = self._own_logits(clone, tokens), ModuleState(clone)
            errors = [_errors(got, first), _errors(got, self._own_logits(clone, tokens))]
            if counter := state.first_change(values_only=True):
                raise UnsupportedModel(f"the model keeps state between calls in {counter}, which a graph cannot follow")
            # A trace takes the length to be 2 or more. A model that fails on one token has no result to differ from.
            if tokens.shape[1] != self.planned.fixed_length:
                with suppress(Exception):
                    errors.append(_errors(got[:, :1], self._own_logits(clone, tokens[:, :1])))
        if self._excess(errors[0], False, _KINDS):
            self._refuse_if_not_causal(tokens)
            if_far()
        self._refuse_if_far(torch.cat(errors), tokens)

    def _refuse_if_not_causal(self, tokens: Tensor) -> None:
        """A model may build a causal mask only while it is traced."""
        other = torch.cat([tokens[:, :1], tokens[:, 1:].flip(1)], 1)
        with trial_copy(self.planned.model) as clone:
            first, again, changed = (self._own_logits(clone, x) for x in (tokens, tokens, other))
        is_repeatable = first.shape[1] == tokens.shape[1] and torch.equal(first, again)
        if is_repeatable and self._excess(_errors(changed[:, :1], first[:, :1]), False, ()):
            raise UnsupportedModel("the model lets a token see the later ones, which a cache does not hold")

    def _refuse_if_far(self, errors: Tensor, tokens: Tensor) -> None:
        is_long = tokens.shape[1] >= _LEAST_LONGER
        if not (error := self._excess(errors, False, range(_PART, len(errors) - _PART // 2, _PART) if is_long else ())):
            return
        finding = f"on {tokens.shape[1]:,} tokens, the logits differ from the model's by {error:.2g} of their size."
        if claims := [current.name for current in self.planned.given if current.exact]:
            raise PlanError(f"{finding} Either {' or '.join(claims)} is wrong, or it should not be declared exact.")
        raise UnsupportedModel(
            f"{finding} The model keeps state between calls, draws random numbers, treats a single token apart or "
            "behaves differently when traced, or an added rule is wrong."
        )

    def _excess(self, errors: Tensor, rounds: bool, cuts: Sequence[int]) -> float:
        """The error, if it is more than rounding explains, and otherwise 0.

        A router can tip either way, which changes single tokens a lot. In half precision that is common, and in a long
        input it happens anyway. There each part between the cuts goes by its median, or by its least if it is short.
        """
        nodes = self.planned.found.attentions() or [self.planned.found.logits]
        is_rough = rounds or self.planned.has_packed_weights or bool(quantised_modules(self.planned.model))
        is_rough |= any(product_dtype(dtype_of(node), errors.device).itemsize < 4 for node in nodes)
        parts = errors.tensor_split([*cuts]) if is_rough or len(errors) >= _LEAST_LONGER else errors.split(1)
        typical = [part.median() if len(part) > len(_CUTS) else part.min() for part in parts if len(part)]
        error = float(torch.stack(typical).max().nan_to_num(torch.inf))
        return error if error > (0.15 if is_rough else 2e-3) else 0

    def _own_logits(self, clone: nn.Module, tokens: Tensor) -> Tensor:
        with self.planned.whole_weights(), without_autocast(tokens.device):
            return plain_logits(clone, tokens.clone())


def _errors(got: Tensor, expected: Tensor) -> Tensor:
    """For each token that the model gives logits for."""
    got, expected = got[0, -expected.shape[1] :].float(), expected[0].float()
    return torch.div((got - expected).norm(dim=-1), expected.norm(dim=-1).clamp(min=1e-6))
