"""Loaded by every Python that has this folder on its path. Acts only in training workers."""

import json
import os
import sys

if "mtdist.training.worker" in sys.orig_argv:
    from tests.support.faults.install import install

    install(**json.loads(os.environ["MTDIST_TEST_FAULT"]))
