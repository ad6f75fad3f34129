"""A network link with a known delay, for kernels that lack netem: `delay_link.py TAP TAP MILLISECONDS`."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), TAP_WITHOUT_HEADER))
    return tap


def main(one, other, milliseconds):
    ends, frames = (open_tap(one), open_tap(other)), deque()
    print("ready", flush=True)
    while True:
        wait = max(frames[0][0] - time.monotonic(), 0) if frames else None
        for tap in select.select(ends, [], [], wait)[0]:
            frame = os.read(tap, 65536)
            frames.append((time.monotonic() + float(milliseconds) / 1000, ends[tap == ends[0]], frame))
        while frames and frames[0][0] <= time.monotonic():
            _, tap, frame = frames.popleft()
            try:
                os.write(tap, frame)
            except OSError:
                continue  # That end is not up yet.


if __name__ == "__main__":
    main(*sys.argv[1:])
