"""Samplers and checkpoints on disk."""

from jaxino.storage.checkpoint import Checkpoint
from jaxino.storage.pickles import register_former_modules
from jaxino.storage.samplers import load, save

register_former_modules()

__all__ = ["Checkpoint", "load", "save"]
