"""Compares benchmark results with their targets and sets the exit status."""

import math
import sys


class TargetChecker:
    def __init__(self):
        self._missed_targets = []

    def check_target(self, name, value, *, minimum=-math.inf, maximum=math.inf):
        is_met = minimum <= value <= maximum
        expected = f"at least {minimum}" if maximum == math.inf else f"at most {maximum}"
        print(f"  {'met' if is_met else 'MISSED':<7}{name}: {value:.4g} ({expected})", flush=True)
        if not is_met:
            self._missed_targets.append(name)

    def exit(self):
        sys.exit(f"Missed: {'; '.join(self._missed_targets)}" if self._missed_targets else 0)
