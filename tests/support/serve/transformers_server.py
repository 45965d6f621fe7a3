"""A real OpenAI-compatible server: `transformers serve` with a small model, on loopback."""

import subprocess
import sys
from contextlib import contextmanager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 300


@contextmanager
def transformers_serve(port):
    """Gives the process at once, before it listens."""
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL, "--host", "127.0.0.1"]
    with subprocess.Popen([*command, "--port", str(port), "--device", "cpu", "--dtype", "float32"]) as server:
        try:
            yield server
        finally:
            server.terminate()
