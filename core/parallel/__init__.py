"""Several ranks that hold one model: who is in a group, and which part of a layer each has."""

from core.parallel.group import Group
from core.parallel.layout import ALONE, Place
from core.parallel.shares import Share

__all__ = ["ALONE", "Group", "Place", "Share"]
