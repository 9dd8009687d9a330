"""Layouts, and plans that move a tensor from any layout to any other."""

from spola.resharding.dtensor import reshard, reshard_into
from spola.resharding.plan import Plan, plan_reshard
from spola.resharding.planner.layout import Block, Layout

__all__ = ["Block", "Layout", "Plan", "plan_reshard", "reshard", "reshard_into"]
