"""The reasons to skip a step. Each guard is one file here, and one line in `GUARDS`."""

from maxengine._device.guards import bad_update, empty, loss_scale, nonfinite, spikes, statistics

# The first that objects is the one reported.
GUARDS = [
    loss_scale.GUARD,
    nonfinite.GUARD,
    empty.GUARD,
    spikes.GUARD,
    statistics.GUARD,
    bad_update.GUARD,
]
