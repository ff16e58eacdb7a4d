"""Several ranks that hold one model: who is in a group, and which part of a layer each has."""

from core.parallel.group import Group
from core.parallel.shares import Share

__all__ = ["Group", "Share"]
