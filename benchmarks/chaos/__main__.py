"""Inject reloads, crashes, Redis faults and corruption under load, and verify every response.

python -m benchmarks.chaos [reloads] [faults] [damage] [latency] [learning]
"""

import argparse
import signal
import sys

from benchmarks.chaos.scenarios import SCENARIOS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", help=f"Any of {', '.join(SCENARIOS)}. Default: all."
    )
    names = parser.parse_args().scenarios or SCENARIOS
    if unknown_names := set(names) - set(SCENARIOS):
        parser.error(f"unknown scenario {min(unknown_names)!r}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Unwinds, which stops the servers.
    failure_count = 0
    for name in names:
        print(f"\n{SCENARIOS[name].__doc__}", flush=True)
        for metric_name, value, maximum in SCENARIOS[name]():
            passed = value <= maximum
            failure_count += not passed
            result = "ok" if passed else "MISSED"
            print(f"  {result:6} {metric_name:76} {value:7.3g}  at most {maximum}", flush=True)
    sys.exit(f"\n{failure_count} target(s) missed" if failure_count else 0)


if __name__ == "__main__":
    main()
