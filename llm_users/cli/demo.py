"""`llm-users demo`"""

import socket
import subprocess
import sys

from llm_users.cli import command_parser
from llm_users.errors import InputError

_SERVER = ("--grpc-port", "0", "--ttft-ms", "60", "--tpot-ms", "20", "--slots", "32")
_PREFILL = ("--prefill-ms-per-token", "0.1")
_TEST = {
    "tokenizer": "words",
    "workload.input_tokens": {"dist": "lognormal", "mean": 550, "stddev": 250, "max": 2000},
    "workload.output_tokens": {"dist": "normal", "mean": 60, "stddev": 15, "min": 10, "max": 120},
    "load.users": 24,
    "load.duration": 10,
    "slo.ttft_ms": 1000,
    "slo.tpot_ms": 50,
}


def main(argv: list[str]) -> int:
    parser = command_parser("demo")
    parser.add_argument("--out", metavar="DIR", help="where to write the results (results/<timestamp>)")
    args = parser.parse_args(argv)

    from llm_users.plugin.launch import launch

    print("Demo: 24 users for 10 s. The server is simulated, so its figures say nothing of any real one.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    command = [sys.executable, "-m", "llm_users", "simulate", "--port", port, *_SERVER, *_PREFILL]
    # A session of its own, so that Ctrl-C leaves it running while the requests drain.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            assert server.stdout
            if not server.stdout.readline():  # It prints a line once it listens.
                raise InputError("the simulator did not start. Run `llm-users simulate` to see why.")
            sys.stdout.flush()
            status = launch({"target.url": f"http://127.0.0.1:{port}", **_TEST}, out=args.out).status
        finally:
            server.terminate()
    print("That server was simulated. For a real one: llm-users run --url http://localhost:8080")
    return status
