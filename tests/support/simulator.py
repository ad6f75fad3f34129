"""Runs `llm-users simulate` on free ports for a test."""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit


class Simulator:
    """Starts at once. Later flags win, so `--port` and `--log` may be given too."""

    def __init__(self, *flags, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="simulator-")
        self._errors = Path(self._folder.name, "stderr")
        flags = [
            "--port",
            "0",
            "--grpc-port",
            "0",
            "--log",
            f"{self._folder.name}/log.jsonl",
            *map(str, flags),
        ]
        self.log_path = Path([flags[i + 1] for i, flag in enumerate(flags) if flag == "--log"][-1])
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "llm_users", "simulate", *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                env=env,
            )
        urls = re.findall(r"\w+://\S+", self.process.stdout.readline())
        if not urls:
            self.stop()
            raise RuntimeError(f"The simulator did not start: {self._errors.read_text()}")
        self.url, self.grpc_url = urls
        self.port = urlsplit(self.url).port

    def log(self, at_least=0):
        """Every request that has ended, in the order of ending. Waits for `at_least` of them."""
        deadline = time.monotonic() + 30
        while True:
            self._catch_up()
            lines = self.log_path.read_bytes().split(b"\n")[:-1]
            if len(lines) >= at_least:
                return [json.loads(line) for line in lines]
            assert time.monotonic() < deadline, f"{len(lines)} requests ended, not {at_least}"
            time.sleep(0.02)

    def _catch_up(self):
        # A line is written just after its reply. Once the simulator has hung up on an empty
        # connection, it has also dealt with all that came before.
        if self.process.poll() is None:
            address = (urlsplit(self.url).hostname, self.port)
            with suppress(OSError), socket.create_connection(address, timeout=5) as sock:
                sock.shutdown(socket.SHUT_WR)
                sock.recv(1)

    def stop(self):
        """Ends it with SIGTERM. The log can still be read."""
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        errors = self._errors.read_text()
        assert "Traceback" not in errors, f"The simulator crashed:\n{errors}"

    def __del__(self):
        self._folder.cleanup()


def events(stream):
    """The JSON events in the text of one of the simulator's streams."""
    return [json.loads(line[6:]) for line in stream.split("\n\n") if line.startswith("data: {")]
