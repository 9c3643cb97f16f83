"""A stand-in for the tuner's referee, for the null GPU, which has neither values nor a clock of its own.

It makes the real calls, and then goes by the `num_stages` of the attention tiles that are being tried.
"""

import os
from dataclasses import dataclass

from mmkernels.ops.races.referee import Referee
from mmkernels.runtime import tuning

FASTEST, WRONG, CRASHES = 1, 4, 5


def _stages():
    return next((config["num_stages"] for config in reversed(tuning.trial.values()) if "BLOCK_OWN" in config), None)


@dataclass
class StandIn(Referee):
    ours: float = 0.5  # of the vendor's time on the wall clock
    replay: float = 0.5  # of the eager call's

    def agrees(self, actual, expected):
        super().agrees(actual, expected)
        if _stages() == CRASHES:
            os.write(2, b"an illegal memory access was encountered\n")
            os._exit(134)
        return _stages() != WRONG

    def device_seconds(self, run):
        super().device_seconds(run)
        return 1e-5 if _stages() == FASTEST else 2e-5

    def wall_seconds(self, runs, calls):
        super().wall_seconds(runs, 1)
        if "replay" in tuning.trial:
            return [1e-3 if tuning.trial["replay"]["library"] else self.replay * 1e-3]
        return [self.ours * 1e-4, 1e-4]
