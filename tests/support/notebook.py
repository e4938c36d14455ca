"""This module runs code as the cells of a notebook, in a real Jupyter kernel."""

import os

from jupyter_client.manager import start_new_kernel

from tests.support.processes import DEADLINE_SECONDS


def run_cells(cells, folder, seconds=DEADLINE_SECONDS):
    """Run the cells in turn, with one thread for each rank, and return what each has shown."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "IPYTHONDIR": str(folder)}
    manager, client = start_new_kernel(DEADLINE_SECONDS, env=env)
    shown = []
    try:
        for cell in cells:
            shown.append([])
            reply = client.execute_interactive(
                cell,
                timeout=seconds,
                output_hook=lambda message: shown[-1].append(message["content"].get("text", "")),
            )
            assert reply["content"]["status"] == "ok", (reply["content"], shown[-1])
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return ["".join(parts) for parts in shown]
