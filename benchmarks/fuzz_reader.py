"""Fuzzes the C reader under AddressSanitizer, and holds it against its Python twin. Needs gcc.

python benchmarks/fuzz_reader.py [SECONDS]
"""

import os
import random
import select
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from array import array
from importlib import import_module
from pathlib import Path

from llm_users.clients.net.clock import ask_for_timestamps, wall_offset
from llm_users.clients.net.reader import PythonSelector, PythonSocketReader
from llm_users.clients.wire.fast_path import NUMBER, SAME_TEXT, STRING, TEXT, PythonTemplate

SOURCE = Path(__file__).parents[1] / "llm_users/clients/native/module.c"
TEMPLATES = [
    (
        [b'data: {"n":', b',"s":"', b'","t":"', b'","u":"', b'"}\n\n'],
        bytes([NUMBER, STRING, TEXT, SAME_TEXT]),
    ),
    ([b'"', b'"', b""], bytes([TEXT, NUMBER])),
    ([b"", b""], bytes([TEXT])),
]
CHARACTERS = [
    b"a",
    b" word",
    b"\\n",
    b"\\\\",
    b"\\u00e9",
    b"\\u5B57",
    b"\\u0000",
    "é😀".encode(),
    b"x" * 2700,
]
NUMBERS = [b"0", b"12", b"-0.5", b"1e-7", b"2.5E+3"]
DAMAGE = [b"", b"\\", b"\\u", b"\\ud83d", b'"', b"\r\n", b"\xff", b"\xc3", b"e", b".", b"-", b"0", b"ffff"]


def damaged(data):
    while random.random() < 0.25:
        at = random.randint(0, len(data))
        rest = data[at + random.choice([0, 1, 2, len(data)]) :]
        data = data[:at] + random.choice([*DAMAGE, random.randbytes(1)]) + rest
    return data


def chunk(literals, holes):
    text, free = (b"".join(random.choices(CHARACTERS, k=random.randint(0, 4))) for _ in range(2))
    values = {TEXT: text, SAME_TEXT: text, STRING: free, NUMBER: random.choice(NUMBERS)}
    event = damaged(literals[0] + b"".join(values[a] + b for a, b in zip(holes, literals[1:], strict=True)))
    return b"%x\r\n%s\r\n" % (len(event), event)


def through_a_socket(server, reader_type, selector, template):
    """A function that sends bytes, and gives what the reader made of them.

    It now and then starts a new reply, and the tokens of the one before show only then.
    """
    ours = socket.create_connection(server.getsockname())
    theirs, offset = server.accept()[0], wall_offset() + 0.01
    ask_for_timestamps(ours)
    theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    state = {}

    def renew(choice):
        """In each way of matching and of decrypting."""
        if state:
            state["reader"].forget()
            selector.remove(state["reader"])
        before = len(state.get("times", ())), state.get("text")
        reader = reader_type(ours, bytes if choice & 1 else None)
        state.update(reader=reader, times=array("d", [0]), text=bytearray())
        state["match"] = template.match if choice & 2 else lambda data: template.match(data)
        selector.add(reader)
        reader.expect(state["match"], state["times"], state["text"], 100)
        return before

    def read(data, choice):
        before = renew(choice) if choice < 4 or not state else None
        theirs.sendall(data)
        select.select([selector], [], [])
        left = [found[:2] if isinstance(found, tuple) else found for _, found in selector.read(offset)]
        if left and isinstance(left[0], tuple):
            state["reader"].expect(state["match"], state["times"], state["text"], 100)
        return left, before

    return read


def fuzz(folder, seconds):
    sys.path.insert(0, folder)
    c, server = import_module("_reader"), socket.create_server(("127.0.0.1", 0))
    pairs = [(c.Template(*parts), PythonTemplate(*parts)) for parts in TEMPLATES]
    readers = [
        (
            through_a_socket(server, c.SocketReader, c.Selector(), a),
            through_a_socket(server, PythonSocketReader, PythonSelector(), b),
        )
        for a, b in pairs
    ]
    time.sleep(0.1)  # Linux takes a moment to begin stamping.
    tried, matched, stop = 0, 0, time.monotonic() + seconds
    while time.monotonic() < stop:
        index = random.randrange(len(TEMPLATES))
        data = damaged(b"".join(chunk(*TEMPLATES[index]) for _ in range(random.choice([1, 1, 1, 2, 4, 5]))))
        in_c, in_python = (template.match(data) for template in pairs[index])
        assert in_c == in_python, data
        # Runs of single tokens fill what the C reader holds back.
        for _ in range(random.choice([1, 1, 1, 20]) if 0 < len(data) < 8192 else 0):
            choice = random.randrange(100)
            assert readers[index][0](data, choice) == readers[index][1](data, choice), data
        tried, matched = tried + 1, matched + (in_c is not None)
    print(f"{tried:,} inputs, of which {matched:,} matched. No fault and no difference.")


def main(seconds="60", folder=None):
    if folder:
        return fuzz(folder, float(seconds))
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-g", "-O1", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        include = f"-I{sysconfig.get_path('include')}"
        subprocess.run(["gcc", *flags, include, SOURCE, "-o", f"{folder}/_reader.so"], check=True)
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        checked = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run(
            [sys.executable, __file__, seconds, folder], env=os.environ | checked
        ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
