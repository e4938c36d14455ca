"""This module declares the options of `mtdist join`."""

from typing import Annotated

from pydantic import AfterValidator

from mtdist.config.options import Flag, section
from mtdist.config.sections.checkpoints import SaveDirConfig
from mtdist.config.sections.cluster import Address, NodeConfig
from mtdist.config.sections.corpora import CacheConfig
from mtdist.config.sections.device import DeviceChoice


@section
class JoinConfig:
    """Join a training run, taking the rank, the config and the data from node0."""

    address: Annotated[str, AfterValidator(lambda a: str(Address.parse(a))), Flag(positional=True)]
    """The address at which node0 listens, as HOST:PORT. Set the environment variable MTDIST_TOKEN
    to node0's token. node0's log shows the token, unless you set it there yourself."""
    cache: CacheConfig
    folder: SaveDirConfig
    node: NodeConfig
    device: DeviceChoice
