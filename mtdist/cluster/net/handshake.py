"""This module lets two nodes prove that they share a secret, by an HMAC challenge and response.

The secret is MTDIST_TOKEN if that is set, and otherwise a digest of the training data. A
machine without the data cannot know the digest, so node0 then also generates a token for
`mtdist join`. The secret itself is never sent.
"""

import hmac
import itertools
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mtdist.cluster.net.channel import Channel, ProtocolError
from mtdist.cluster.net.messages import Exit, Greeting, Preparing, Proof
from mtdist.errors import ClusterError

T = TypeVar("T", Greeting, Proof)

TOKEN_VARIABLE = "MTDIST_TOKEN"
JOIN_NEEDS_TOKEN = (
    f"mtdist join needs node0's {TOKEN_VARIABLE}.\nSet it here to the same value. If none is set "
    "on node0, its log shows the whole command, with a token that it has made for this run."
)
# Each side signs its own label, so that its proof cannot be sent back to it. With other labels,
# two versions of mtdist would report a wrong secret instead of their versions.
_PEER_LABEL, _NODE0_LABEL = "newcomer", "node0"


class StillPreparingError(Exception):
    """Node0 is running, but admits nobody until it has prepared its text."""


def read_user_token() -> str:
    """Return the user's token without surrounding whitespace, or "" if none is set."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


@dataclass(frozen=True, repr=False)
class Credentials:
    """These are a node's secrets. Without data or a token, as in `bench`, the secret is empty."""

    data_digest: Sequence[bytes] | None = None
    user_token: str = field(default_factory=read_user_token)
    generated_token: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def token(self) -> bytes:
        """The key that a machine must have to download the data with `mtdist join`."""
        return os.fsencode(self.user_token or self.generated_token)

    @property
    def keys(self) -> Sequence[bytes]:
        """The keys of a node that has its own copy of the data. One matching key is enough."""
        return [self.token] if self.user_token else self.data_digest or [b""]


@dataclass(frozen=True)
class AuthenticatedPeer:
    """This is what node0 knows about a peer after the handshake."""

    is_returning: bool
    has_token: bool
    """Whether the peer proved the token, and not only the digest of the data."""


async def authenticate_to_node0(
    channel: Channel, credentials: Credentials, *, is_returning: bool
) -> None:
    """Prove this node's secret to node0, and check node0's proof in return."""
    mine, keys = Greeting(nonce=secrets.token_hex(16), is_returning=is_returning), credentials.keys
    channel.send(mine)
    if isinstance(theirs := await channel.receive(), Preparing):
        raise StillPreparingError
    if not isinstance(theirs, Greeting):
        raise ProtocolError
    channel.send(_make_proof(keys, _PEER_LABEL, mine, theirs))
    answer = await channel.receive()
    if not (
        isinstance(answer, Proof)
        and _proofs_match(answer, _make_proof(keys, _NODE0_LABEL, mine, theirs))
    ):
        raise ClusterError(_explain_refusal(credentials))


async def authenticate_peer(channel: Channel, credentials: Credentials) -> AuthenticatedPeer:
    """Check the peer's proof before sending node0's, which would allow offline guessing."""
    theirs, mine = (
        await _expect_without_quoting(channel, Greeting),
        Greeting(nonce=secrets.token_hex(16)),
    )
    channel.send(mine)
    offered = await _expect_without_quoting(channel, Proof)
    for key in (credentials.token, *credentials.keys):
        if _proofs_match(offered, _make_proof([key], _PEER_LABEL, theirs, mine)):
            channel.send(_make_proof([key], _NODE0_LABEL, theirs, mine))
            return AuthenticatedPeer(theirs.is_returning, has_token=key == credentials.token)
    # Without a token, mtdist 0.1.0 has an empty secret, and shows this text to its user.
    refusal = (
        f"its training data or its {TOKEN_VARIABLE} differs from rank 0's, or it runs another "
        "version of mtdist"
    )
    channel.send(Exit(exit_code=ClusterError.exit_code, reason=refusal))
    raise ClusterError(refusal)


async def _expect_without_quoting(channel: Channel, kind: type[T]) -> T:
    """Act like `Channel.expect`, but keep an unauthenticated peer's text out of the error."""
    if not isinstance(message := await channel.receive(), kind):
        raise ProtocolError
    return message


def _explain_refusal(credentials: Credentials) -> str:
    if credentials.user_token:
        return (
            f"This node's {TOKEN_VARIABLE} differs from rank 0's.\nSet the same value on all "
            "nodes. If none is set on node0, its log shows the one that it has made for this run."
        )
    if credentials.data_digest:
        return (
            f"This node's training data or {TOKEN_VARIABLE} differs from rank 0's.\nGive every "
            "node the same command, data, languages and version of mtdist. If node0 has a token, "
            "set it here too."
        )
    return f"Rank 0 runs another command, or has an {TOKEN_VARIABLE} that is not set here."


def _make_proof(keys: Sequence[bytes], label: str, peer: Greeting, node0: Greeting) -> Proof:
    # Both nonces make a proof useless for any other connection.
    statement = f"mtdist {label} {peer.nonce} {node0.nonce}".encode()
    return Proof(digest=" ".join(hmac.new(key, statement, "sha256").hexdigest() for key in keys))


def _proofs_match(offered: Proof, expected: Proof) -> bool:
    pairs = itertools.product(offered.digest.encode().split(), expected.digest.encode().split())
    return any(hmac.compare_digest(*pair) for pair in pairs)
