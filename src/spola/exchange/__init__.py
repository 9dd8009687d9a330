"""The token exchange and its kernels."""

from spola.exchange.background import Pending
from spola.exchange.balancing import balance
from spola.exchange.exchange import Exchange, Stats
from spola.exchange.routed import Routed
from spola.kernels.quant import Quant

__all__ = ["Exchange", "Pending", "Quant", "Routed", "Stats", "balance"]
