"""passes.json: the names of the user's passes that an export was made with.

It is a file of its own, since the first release's reader refuses a manifest with a key that it does not know.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from attnrewrite.errors import InputError
from attnrewrite.exporting.manifest import Manifest
from attnrewrite.passes import Pass
from attnrewrite.support.files import read_json

FORMAT_VERSION = 1
_FILE = "passes.json"


def record_passes(passes: Sequence[Pass], folder: Path) -> None:
    if passes:
        content = {"version": FORMAT_VERSION, "passes": [current.name for current in passes]}
        (folder / _FILE).write_text(json.dumps(content) + "\n", encoding="utf-8")


def require_recorded_passes(given: Sequence[Pass], manifest: Manifest, folder: Path) -> None:
    """Without them the check would blame the export. Whether they compute the same is left to the logits."""
    if _FILE not in manifest.files:
        return
    content = read_json(folder / _FILE, "the list of the export's passes")
    if (version := content.get("version")) != FORMAT_VERSION:
        raise InputError(f"{folder / _FILE} has format version {version!r}, and this release reads {FORMAT_VERSION}")
    names = content.get("passes")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{folder / _FILE} is damaged. Export again, to another folder.")
    if missing := Counter(names) - Counter(current.name for current in given):
        raise InputError(
            f"the export was made with passes that were not given: {', '.join(missing.elements())}. "
            "Give the same ones with --passes FILE (in Python, passes=[...])."
        )
