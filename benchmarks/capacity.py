"""How often `llm-users search` is right, on queueing models that are played in no real time.

The true capacity is the highest load at which 400,000 requests meet the SLO. Each answer is then held for ten
times as long as the search held it, with other random numbers.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.metrics.test_capacity import MODELS, trial
from tests.support.queues import true_capacity


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    flags.add_argument("--seeds", type=int, default=100)
    options = flags.parse_args()
    print("| model | true | holds | median of true | interval covers | requests | minutes |")
    for name in options.models:
        true = true_capacity(*MODELS[name])
        trials = np.array([trial(*MODELS[name], true, seed) for seed in range(options.seeds)])
        holds, _, covers, _, _ = trials.mean(axis=0)
        _, share, _, requests, seconds = np.median(trials, axis=0)
        figures = (
            f"{true:.3g} | {holds:.0%} | {share:.0%} | {covers:.0%} | {requests:,.0f} | {seconds / 60:.0f}"
        )
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
