"""This module runs `mtdist join`, which adds a node that has only node0's address and token."""

import logging
import os
from functools import partial

from mtdist.cluster.net.handshake import TOKEN_VARIABLE
from mtdist.cluster.net.interfaces import LOOPBACK, choose_interface
from mtdist.cluster.placement import count_gpus
from mtdist.cluster.supervisor.join_client import request_join
from mtdist.config.commands.join import JoinConfig
from mtdist.config.commands.train import TrainConfig
from mtdist.config.options import Values, build, flatten
from mtdist.config.sections.cluster import Address, ClusterConfig
from mtdist.data.cache import keep_in_use
from mtdist.training.commands.train import train
from mtdist.training.from_text.node_config import keep_inheritable
from mtdist.training.from_text.other_nodes import make_folder_for_copies

logger = logging.getLogger(__name__)


def join(config: JoinConfig) -> None:
    """Get the options, the data and a rank from node0, and then train as that rank."""
    choose_interface(config.node.socket_ifname, LOOPBACK)  # fails early on a wrong name
    own, address = flatten(config), Address.parse(config.address)
    wanted = config.node.nprocs_per_node or max(1, count_gpus(config.device))
    make_folder = partial(make_folder_for_copies, config.cache)
    offer, folders, grant = request_join(address, build(ClusterConfig, own), make_folder, wanted)
    for folder in folders:
        keep_in_use(folder, owner=config)
    logger.info("joining as rank %d", grant.first_rank)
    if offer.admits_by_data:
        # A restarted node0 generates another token, but the digest of the data stays valid.
        del os.environ[TOKEN_VARIABLE]

    data: Values = (
        {"data": ":".join(map(str, folders))}
        if offer.choices is None
        else {"prepared_folders": folders, "choices": keep_inheritable(offer.choices)}
    )
    placement = {
        "distributed_init_method": config.address,
        "distributed_rank": grant.first_rank,
        "nprocs_per_node": min(wanted, grant.count),
    }
    train(build(TrainConfig, keep_inheritable(offer.options) | own | data | placement))
