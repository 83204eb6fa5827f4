"""What `check_updates` and `average_weights` cost, against a floor that averages alike."""

import dataclasses

import contenders
from timing import interleave, machine, print_row, ratio
from workloads import WORKLOADS


def main() -> None:
    print(f"Times the floor, as median (quartiles), on {machine()}.\n")
    print_row("Workload", "check_updates", "average_weights", "Both", header=True)
    for name in "compute", "update":
        work = WORKLOADS[name]()
        runners = {
            "floor": contenders.floor(work),
            "checking": contenders.maxengine(work, check_updates=True),
            "averaging floor": contenders.floor(dataclasses.replace(work, decay=0.999)),
            "averaging": contenders.maxengine(work, average_weights=0.999),
            "both": contenders.maxengine(work, average_weights=0.999, check_updates=True),
        }
        floor, checking, averaging_floor, *others = interleave(runners, 31, burst=0.4).values()
        print_row(name, ratio(checking, floor), *(ratio(x, averaging_floor) for x in others))


if __name__ == "__main__":
    main()
