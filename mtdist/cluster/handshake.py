"""How two nodes prove to each other that they know MTDIST_TOKEN, without sending it."""

import hmac
import os
import secrets

from mtdist.cluster.channel import Channel
from mtdist.cluster.messages import Exit, Greeting, Proof
from mtdist.errors import ClusterError

TOKEN_VARIABLE = "MTDIST_TOKEN"


async def greet_node0(channel: Channel, *, is_returning: bool) -> None:
    mine = Greeting(nonce=secrets.token_hex(16), is_returning=is_returning)
    channel.send(mine)
    theirs = await channel.expect(Greeting)
    channel.send(_proof("newcomer", mine, theirs))
    if not _holds(await channel.expect(Proof), _proof("node0", mine, theirs)):
        raise ClusterError(f"Rank 0 does not know this node's {TOKEN_VARIABLE}. Set it there too.")


async def greet_newcomer(channel: Channel) -> Greeting:
    """The newcomer proves itself first, so that a stranger learns nothing to guess against."""
    theirs, mine = await channel.expect(Greeting), Greeting(nonce=secrets.token_hex(16))
    channel.send(mine)
    if not _holds(await channel.expect(Proof), _proof("newcomer", theirs, mine)):
        refusal = f"The nodes' {TOKEN_VARIABLE} differs. Set it to the same value on all of them."
        channel.send(Exit(exit_code=ClusterError.exit_code, reason=refusal))
        raise ClusterError(refusal)
    channel.send(_proof("node0", theirs, mine))
    return theirs


def _proof(role: str, newcomer: Greeting, node0: Greeting) -> Proof:
    # No token is the empty token. Both nonces make a proof useless for any other connection.
    token = os.fsencode(os.environ.get(TOKEN_VARIABLE, ""))
    statement = f"mtdist {role} {newcomer.nonce} {node0.nonce}".encode()
    return Proof(digest=hmac.new(token, statement, "sha256").hexdigest())


def _holds(offered: Proof, expected: Proof) -> bool:
    return hmac.compare_digest(offered.digest.encode(), expected.digest.encode())
