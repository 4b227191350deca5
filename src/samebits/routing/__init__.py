"""Where tokens went: traces and their summaries, skewed loads for tests, and a balancer."""

from samebits.routing.balancer import rebalance_experts
from samebits.routing.skew import get_unbalanced_scores

__all__ = ["get_unbalanced_scores", "rebalance_experts"]
