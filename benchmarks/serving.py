"""`attnrewrite serve` and `transformers serve`, one after the other, under the same load.

    python -m benchmarks.serving LOAD.py [--model MODEL] [--loads 10]

LOAD.py loads the completions route on a loopback port. It takes `--port`, `--model`, `--seconds`, `--seed`, which
chooses the prompts, and `--no-end transformers`, which switches the end token off as that server needs. It prints one
JSON object with the keys in `COLUMNS`, and fails unless every request is answered.

The extra `dev` has all that is needed: fastapi, uvicorn and openai for `transformers serve`, and psutil.
"""

import argparse
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil

HOST = "127.0.0.1"
PEER_OPTIONS = "--continuous-batching --device cpu --dtype float32 --cb-num-blocks 80 --cb-max-batch-tokens 512"
COLUMNS = {
    "output_tokens": "output tokens",
    "output_tokens_per_s": "output tokens/s",
    "ttft_ms_p50": "first token, median ms",
    "ttft_ms_p99": "p99",
    "itl_ms_p50": "between tokens, median ms",
    "itl_ms_p99": "p99",
}
START_SECONDS, LOAD_SECONDS, STOP_SECONDS = 1200, 600, 30


@dataclass
class Server:
    process: psutil.Popen
    port: int

    def is_healthy(self) -> bool:
        connection = HTTPConnection(HOST, self.port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    def load(self, script: Path, model: str, seed: int, *options: str) -> dict[str, float]:
        given = ["--port", self.port, "--model", model, "--seconds", LOAD_SECONDS, "--seed", seed, *options]
        done = subprocess.run([sys.executable, script, *map(str, given)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the load failed:\n{done.stdout}{done.stderr}")
        figures: dict[str, float] = json.loads(done.stdout)
        return figures

    def resident_mib(self) -> int:
        return round(self.process.memory_info().rss / 2**20)

    def stop(self) -> None:
        family = [self.process]
        with suppress(psutil.NoSuchProcess):
            family += self.process.children(recursive=True)
            self.process.terminate()
        for survivor in psutil.wait_procs(family, STOP_SECONDS)[1]:
            survivor.kill()


@contextmanager
def serving(program: str, arguments: Sequence[str]) -> Iterator[Server]:
    """A server that has answered /health. Its log is shown only if something fails."""
    with socket.create_server((HOST, 0)) as unused:
        port = unused.getsockname()[1]
    command = [Path(sys.executable).with_name(program), "serve", *arguments, "--host", HOST, "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server, began = Server(psutil.Popen(command, stdout=log, stderr=log), port), time.monotonic()
        try:
            while not server.is_healthy():
                if server.process.poll() is not None or time.monotonic() - began > START_SECONDS:
                    raise RuntimeError(f"{program} serve did not start")
                time.sleep(0.5)
            print(f"{program} answered /health after {time.monotonic() - began:.0f} s", file=sys.stderr)
            yield server
        except RuntimeError as error:
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\n{error}")
        finally:
            server.stop()


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", type=Path, metavar="LOAD.py")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loads", type=int, default=10, help="loads of our server, each with new prompts")
    args = parser.parse_args()
    if not args.script.is_file() or args.loads < 1:
        parser.error("LOAD.py must be a file, and --loads at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no server outlives this process.

    print_row("server", "load", *COLUMNS.values(), "resident MiB")
    print_row(*["---"] * (len(COLUMNS) + 3))
    with serving("transformers", [args.model, *PEER_OPTIONS.split()]) as server:
        theirs = server.load(args.script, args.model, 0, "--no-end", "transformers")
        print_row("transformers", 1, *(theirs[key] for key in COLUMNS), "")
    ours, resident = [], []
    with serving("attnrewrite", [args.model]) as server:
        for seed in range(args.loads):
            ours.append(server.load(args.script, args.model, seed))
            resident.append(server.resident_mib())
            print_row("attnrewrite", seed + 1, *(ours[-1][key] for key in COLUMNS), resident[-1])
    ratio = ours[0]["output_tokens_per_s"] / theirs["output_tokens_per_s"]
    print(f"\nOn the same prompts, attnrewrite gives {ratio:.2f} times the output tokens a second of transformers.")
    print(f"It holds {resident[0]:,} MiB after the first load, and {resident[-1]:,} MiB after load {args.loads}.")


if __name__ == "__main__":
    main()
