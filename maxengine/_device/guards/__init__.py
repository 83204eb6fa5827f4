"""The reasons to skip a step. Each guard is one file here, and one line in `GUARDS`."""

from maxengine._device.guards import empty, nonfinite, spikes

# The first that objects is the one reported.
GUARDS = [
    nonfinite.GUARD,
    empty.GUARD,
    spikes.GUARD,
]
