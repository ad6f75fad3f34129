"""The CPU time and memory that findings take, decoding included, as the records grow in number.

The records are those of a modelled server with a queue, blocking prefills and cache misses, over and over.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from llm_users.datatypes.record import Record
from llm_users.metrics.findings import find
from tests.support.records import run_of
from tests.support.served import Served

BATCH = 1000


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--records", type=int, nargs="+", default=[100_000, 1_000_000])
    counts = flags.parse_args().records
    prompts = ((20, 100),) * 30 + ((2000, 6000),)
    load = {"users": (200,), "slots": 128, "duration": 300_000, "outputs": (100, 200), "turns": 3}
    records = Served(np.random.default_rng(0), blocking=True, miss=0.5, prompts=prompts, **load).run()
    lap_s = records[-1].elapsed + records[-1].e2e_ms / 1000
    encoder, decoder = msgspec.json.Encoder(), msgspec.json.Decoder(Record)
    lines = [encoder.encode_lines(records[at : at + BATCH]) for at in range(0, len(records) - BATCH, BATCH)]

    empty = run_of([])
    summary = empty.summary()
    for count in counts:

        def read(count=count):
            for number in range(count // BATCH):
                lap, place = divmod(number, len(lines))
                batch = decoder.decode_lines(lines[place])
                for record in batch:
                    record.start += lap * lap_s
                    record.elapsed += lap * lap_s
                yield batch

        before = time.process_time()
        found = find(read, summary, empty.config)
        seconds = time.process_time() - before
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        kinds = ", ".join(finding.heading.lower() for finding in found.findings)
        print(
            f"{count:,} records of 150 tokens: {seconds:.1f} s of CPU, peak {peak_mb:.0f} MB; found {kinds}"
        )


if __name__ == "__main__":
    main()
