"""The last step of `compile`: a short chunked run of the captured graph against the model itself."""

import torch
from torch import Tensor, nn

from attnrewrite.backends.torch import TorchBackend
from attnrewrite.capture.opaque import quantised_modules
from attnrewrite.capture.twin import make_twin, plain_logits
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.nodes import dtype_of
from attnrewrite.ir.program import Program
from attnrewrite.plan import Buckets
from attnrewrite.planning.planner import EXACT_PASSES, apply_passes
from attnrewrite.runtime.runner import Runner

_LENGTH, _FIRST_CHUNK = 13, 8


@torch.no_grad()
def original_logits(model: nn.Module, ids: Tensor) -> Tensor:
    """From a twin, since some models change themselves as they run."""
    shared = [model.get_submodule(path) for path in quantised_modules(model)]
    return plain_logits(make_twin(model, shared), ids)


def check_against_model(model: nn.Module, found: Program) -> None:
    runner = Runner(apply_passes(found, EXACT_PASSES), TorchBackend(), Buckets())
    length, vocabulary = min(_LENGTH, found.limit.tokens), runner.known_ids or runner.vocabulary
    # Low ids are often special, such as the padding from which RoBERTa counts its positions.
    ids = torch.randint(min(3, vocabulary - 1), vocabulary, (1, length), generator=torch.Generator().manual_seed(0))
    ids, cache = ids.to(found.device), runner.new_cache(1)
    chunks = ids.tensor_split([cut for cut in (_FIRST_CHUNK, _FIRST_CHUNK + 1) if cut < length], 1)
    got = torch.cat([runner(chunk, None, cache) for chunk in chunks], 1)
    expected = original_logits(model, ids).float()
    errors = (got[:, -expected.shape[1] :] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)

    # In half precision a router can tip either way, which changes single tokens a lot.
    rough = bool(quantised_modules(model)) or any(dtype_of(node).itemsize < 4 for node in found.attentions())
    error, allowed = (errors.median(), 0.15) if rough else (errors.max(), 2e-3)
    if not error <= allowed:
        raise UnsupportedModel(
            f"the graph's logits differ from the model's by {float(error):.2g} of their size on a short input. "
            "The model keeps state between calls, draws random numbers or behaves differently when traced, "
            "or an added rule is wrong."
        )
