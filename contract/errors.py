"""The error raised where a contraction cannot be planned as asked."""


class PlanError(ValueError):
    """A contraction is well formed, but its order, tiles, partition or limits cannot be met."""
