"""Inspect's sandbox `coppice`. Inspect imports this through the package's entry point."""

from ._config import Config
from ._environment import Environment

__all__ = ["Config", "Environment"]
