"""From traced nodes to a replayable program: fuse, place, plan memory, link."""

from bitlane.graph.fuse import fuse
from bitlane.graph.memory import Arenas
from bitlane.graph.place import Placer
from bitlane.graph.program import Plan, Program

__all__ = ["Arenas", "Placer", "Plan", "Program", "fuse"]
