"""Caches that commit 2703aa4 saved, under plans whose stores have changed since."""

import pytest
from safetensors.torch import load_file

from attnrewrite import InputError
from tests.data.migrated_caches import CACHES, FOLDER, compiled, go_on
from tests.helpers import assert_close, mean_kl

pytestmark = pytest.mark.usefixtures("capture_each_model_once")


@pytest.mark.parametrize("name", CACHES)
def test_a_released_cache_goes_on_as_it_did(name, tmp_path):
    fast, expected = compiled(name), load_file(FOLDER / "logits.safetensors")[name]
    (cache := fast.load_cache(FOLDER / f"{name}.safetensors")).save(tmp_path / "again")
    if name != "latent_fp8":  # The others have forgotten tokens that a crop would need.
        with pytest.raises(InputError, match="cannot crop"):
            cache.crop(-3)
    for logits in (go_on(fast, cache), go_on(fast, fast.load_cache(tmp_path / "again"))):
        if name in ("latent_fp8", "latent_spans_int8"):  # What is rounded is now the latent, and not the heads.
            assert mean_kl(expected, logits) < (2e-3 if "fp8" in name else 2e-5)
        else:
            assert_close(logits, expected, 1e-5)
