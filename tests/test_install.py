import subprocess
import sys
import zipfile

from tests.helpers import ROOT

SOURCES = {"attnrewrite": "attnrewrite", "passes": "attnrewrite/passes", "backends": "attnrewrite/backends"}


def test_the_wheel_holds_every_source_file(tmp_path):
    """Packages are listed by hand in pyproject.toml, and a checkout works without them."""
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True, capture_output=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = ((folder, path) for folder in SOURCES for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc")
    assert not {f"{SOURCES[folder]}/{path.relative_to(ROOT / folder).as_posix()}" for folder, path in files} - packed
