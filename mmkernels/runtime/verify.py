"""The first-use check."""

from mmkernels.runtime import launches


class Gate(launches.Watch):
    pass
