"""The long stress run: claim races, then kills and GPU faults under a spilling job.

It always uses the simulator, which can tell what every process still holds.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from dask_gpusetup.testing import SimulatedGPU, Simulator

ROOT = str(Path(__file__).parent.parent)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer rounds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rounds, events = (2, 5) if options.quick else (100, 200)

    sys.path.insert(0, ROOT)
    os.environ["PYTHONPATH"] = ROOT
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    from tests.stress.churn import churn
    from tests.stress.race import race, race_shapes

    began = time.monotonic()
    with Simulator(8) as sim:
        sim.run(race, options.seed, rounds, timeout=None)
    print(f"{rounds} races of 64 claimants for 8 simulated GPUs: all even.", flush=True)
    islands = [0, 1] * 4
    with Simulator([SimulatedGPU(island=island) for island in islands]) as sim:
        granted = sim.run(race_shapes, options.seed, 4 * rounds, islands, timeout=None)
    print(
        f"{4 * rounds} races of all shapes, with kills: {granted[4]} sets of four, "
        f"{granted[2]} of two and {granted[1]} other slots, and no GPU given twice.",
        flush=True,
    )
    with Simulator(3) as sim, tempfile.TemporaryDirectory() as directory:
        os.environ.update(sim.env)
        churn(sim, Path(directory), options.seed, events)
    print(f"{events} kills, restarts, joins and faults: all right, and nothing left.")
    print(f"Seed {options.seed}, {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
