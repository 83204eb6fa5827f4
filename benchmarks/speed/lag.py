"""Counts the calls that a batch of 8 groups of 8 takes, with log-normal lengths, by `max_lag`."""

import argparse
import tempfile
from pathlib import Path

from counting import counts, write_small_model
from timing import print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--lags", type=int, nargs="+", default=range(5))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = write_small_model(Path(name), args.max_tokens)
        for max_lag in args.lags:
            means = counts(folder, args.max_tokens, max_lag, args.batches)
            if max_lag == args.lags[0]:
                print_row("max_lag", *means, header=True)
            print_row(str(max_lag), *(f"{x:.4g}" for x in means.values()))


if __name__ == "__main__":
    main()
