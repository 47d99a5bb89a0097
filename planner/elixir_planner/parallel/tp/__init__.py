"""Tensor parallelism: tensors of which each rank holds a shard.

Importing the package registers the operators' rules, so a `SplitTensor` has them all wherever it is imported from.
"""

from . import autograd_rules, matmul_rules, pointwise_rules, shape_rules

__all__ = ["autograd_rules", "matmul_rules", "pointwise_rules", "shape_rules"]
