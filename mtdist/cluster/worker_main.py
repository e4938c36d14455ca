"""Runs a worker's module. Collecting garbage amid torch's imports would slow every restart."""

import gc
import runpy
import sys

if __name__ == "__main__":
    gc.disable()  # until `worker_side.supervised`
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
