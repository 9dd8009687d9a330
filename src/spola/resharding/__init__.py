"""Layouts, and plans that move a tensor from any layout to any other."""

from spola.resharding.dtensor import reshard as reshard, reshard_into as reshard_into
from spola.resharding.plan import Plan as Plan, plan_reshard as plan_reshard
from spola.resharding.planner.layout import Block as Block, Layout as Layout
