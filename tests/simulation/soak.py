"""Run the simulator for a million steps, or replay one seed."""

import argparse

from simulation.kinds import GROUPS, KINDS, WITH_PEERS
from simulation.simulator import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first run; each later run adds one")
    parser.add_argument(
        "--runs",
        type=int,
        default=250,
        help="of each kind: with and without checkpoints and tenants, with peers, and in groups",
    )
    parser.add_argument("--steps", type=int, default=1000, help="in each run")
    parser.add_argument("--focus", help="an action to draw far more often than usual, such as audit")
    arguments = parser.parse_args()
    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    steps, focus = arguments.steps, arguments.focus
    kinds = KINDS + WITH_PEERS + GROUPS
    hits = [simulate(seed, steps, kind, focus=focus).hits for seed in seeds for kind in kinds]
    device, host, storage = map(sum, zip(*hits, strict=True))
    print(f"{len(hits) * arguments.steps:,} steps without a fault.")
    print(f"Pages reused: {device:,} from the device, {host:,} from the host, {storage:,} from storage.")


if __name__ == "__main__":
    main()
