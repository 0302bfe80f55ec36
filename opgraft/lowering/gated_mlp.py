"""Plans `fused.gated_mlp` for an engine that sums in banks. Others plan it as linear layers.

The gate and then the up projection of a token tile are summed a group of channel tiles at a time.
Each group is drained into the buffer before the next takes its banks.
"""

from __future__ import annotations

from opgraft.common.rounding import ceil_div
from opgraft.declarations.linear import BankGroups
from opgraft.declarations.problem import CannotRun, Problem
from opgraft.ir.fused.linear import GatedMlpAttrs
from opgraft.lowering.linear.weight import weight_of
from opgraft.lowering.plan import Plan, at_each_count, group_width
from opgraft.targets.schema import BankedTarget


def plan(problem: Problem[GatedMlpAttrs], target: BankedTarget) -> Plan:
    limits, preferences, weight = target.limits, target.preferences, weight_of(problem)
    if weight.normed:
        raise CannotRun("the rule for banks has no place for a norm")
    tiles = ceil_div(weight.out_features // 2, limits.bank_values)
    in_banks = limits.banks if preferences.group_banks else limits.banks // tiles
    if not in_banks:
        raise CannotRun(f"ungrouped, its {tiles} channel tiles need more than {limits.banks} banks")
    allowed = max(min(in_banks, preferences.max_tile_tokens // limits.partitions), 1)
    measured = {t.tokens: t.tile for t in preferences.token_tiles if t.hidden == weight.in_features}

    def tiled(subtiles: int) -> BankGroups:
        width = min(group_width(limits.banks, subtiles), tiles)
        tile = (subtiles * limits.partitions, width * limits.bank_values)
        return BankGroups(tile, subtiles=subtiles, group_width=width)

    def wanted(tokens: int) -> int:
        return min(allowed, ceil_div(measured.get(tokens, tokens), limits.partitions))

    def kernel(tokens: int) -> BankGroups:
        """A tile of one subtile that still does not fit is refused with the other limits."""
        for subtiles in range(wanted(tokens), 1, -1):
            if tiled(subtiles).buffer_bytes(problem, target) <= limits.buffer_bytes_per_partition:
                return tiled(subtiles)
        return tiled(1)

    steps = range(limits.partitions, (allowed + 1) * limits.partitions, limits.partitions)
    bounds = [*steps, *(count + offset for count in measured for offset in (-1, 0, 1))]
    schedule = at_each_count(problem, kernel, bounds)
    tokens = problem.tokens or steps[-1]
    chosen = BankGroups.from_variant(schedule.variant_for(tokens))
    reason = f"each weight is read once for {chosen.tile[0]} tokens"
    if chosen.subtiles < wanted(tokens):
        reason += ", which is as many as the buffer holds"
    rule = "accumulator banks, " + ("in groups" if preferences.group_banks else "ungrouped")
    return Plan(schedule, True, reason, rule=rule)
