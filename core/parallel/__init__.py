"""Several ranks that hold one model: their process groups, and each one's shard of a layer."""

from core.parallel.group import Group
from core.parallel.layout import ALONE, Place
from core.parallel.shares import Share

__all__ = ["ALONE", "Group", "Place", "Share"]
