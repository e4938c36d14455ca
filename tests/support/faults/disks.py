"""This module simulates disks that are slow, full or wiped while a worker saves."""

import errno
import os
import shutil
import signal
import time
from pathlib import Path

import mtdist.checkpoint.folder
import mtdist.training.build


def _before_writes(fault):
    real_write = mtdist.checkpoint.folder.write_checkpoint

    def write(checkpoint, path, **options):
        fault(checkpoint.training.train_state["num_updates"], path)
        real_write(checkpoint, path, **options)

    mtdist.checkpoint.folder.write_checkpoint = write


def fill(from_update):
    def fault(update, _):
        if update >= from_update:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    _before_writes(fault)


def slow_down(seconds):
    _before_writes(lambda *_: time.sleep(seconds))


def delete_folder_during_save(at_update):
    def fault(update, path):
        if update == at_update and not Path("was-deleted").exists():
            Path("was-deleted").touch()
            shutil.rmtree(path.parent)

    _before_writes(fault)


def delete_folder_during_start():
    real_find_starting_point = mtdist.training.build.find_starting_point

    def find_starting_point(data, *arguments):
        start = real_find_starting_point(data, *arguments)
        shutil.rmtree(data.config.checkpoints.save_dir)
        return start

    mtdist.training.build.find_starting_point = find_starting_point


def delete_folder_and_die(at_update):
    def fault(update, path):
        if update == at_update:
            shutil.rmtree(path.parent)
            os.kill(os.getpid(), signal.SIGKILL)

    _before_writes(fault)
