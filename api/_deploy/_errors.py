"""How a deploy fails."""

from packcall.rpc._errors import RPCError


class DeployError(RPCError):
    """The board cannot take packcall, or the attempt failed."""
