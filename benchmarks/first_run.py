"""A first run on a CUDA card, in stages. `make gpu-check` and `make gpu-bench` each end within nine minutes.

Each stage has its own process and a time limit, and writes its log as it goes. So a crash or a hang costs one stage.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

_SANITIZER = "compute-sanitizer"


def stages(part: str, tiny: bool, out: Path) -> list[tuple[str, int, list[str]]]:
    """The name, seconds and command of each."""
    python, size = [sys.executable, "-u", "-m"], ["--tiny"] * tiny
    tests = [*python, "pytest", "--verbose", "-p", "no:cacheprovider", "tests/test_cuda.py"]
    workers = ["--numprocesses", "8"] if find_spec("xdist") else []
    if part == "check":
        # torch's allocator hands out parts of large blocks, inside which the sanitizer would see no overrun.
        watching = [
            "env",
            "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
            _SANITIZER,
            "--error-exitcode=1",
            "--target-processes=all",
        ]
        return [
            ("values", 120, [*tests, *workers, "-k", "real_head_sizes"]),
            ("graphs", 100, [*tests, *workers, "-k", "not (real_head_sizes or fused_steps or backward)"]),
            ("sanitizer", 120, [*watching, *tests, *workers, "-k", "each_kernel"]),
            ("fuse", 90, [*tests, *workers, "-k", "fused_steps"]),
            ("backward", 90, [*tests, *workers, "-k", "backward"]),
        ]
    return [
        ("tiles", 80, [*python, "benchmarks.kernels", "--tune", *size]),
        ("kernels", 130, [*python, "benchmarks.kernels", *size]),
        ("model", 150, [*python, "benchmarks.llama_8b", "--trace", str(out / "trace.json"), *size]),
    ]


def run(command: list[str], seconds: float, log: Path) -> str:
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["check", "bench"])
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the folder for the logs")
    parser.add_argument("--rehearse", action="store_true", help="on the stand-in: tiny sizes, and ten times the time")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for name, seconds, command in stages(options.part, options.rehearse, options.out):
        log, began = options.out / f"{name}.log", time.monotonic()
        # On the stand-in, the sanitizer would take the driver's place, and Inductor's kernels would give no values.
        if (options.rehearse and name in ("sanitizer", "fuse")) or (
            name == "sanitizer" and not shutil.which(_SANITIZER)
        ):
            outcome = "skipped"
        else:
            outcome = run(command, seconds * (10 if options.rehearse else 1), log)
            print("\n".join(log.read_text().splitlines()[-(3 if options.part == "check" else 40) :]))
        record = {"stage": name, "outcome": outcome, "seconds": round(time.monotonic() - began)}
        with (options.out / "stages.jsonl").open("a") as file:
            print(json.dumps(record), file=file)
        print(f"{name}: {outcome} after {record['seconds']} s", flush=True)
        has_failed |= outcome not in ("passed", "skipped")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
