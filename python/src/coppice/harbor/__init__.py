"""`harbor run -e coppice.harbor:Environment`: the attempts at a task fork from one start."""

from .environment import Environment, Options, SandboxLost

__all__ = ["Environment", "Options", "SandboxLost"]
