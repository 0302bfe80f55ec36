"""Writes tuning files whose entries no tuner has timed."""

from opgraft.api import named_or_detected
from opgraft.lowering.planners import plan_by_rule
from opgraft.lowering.tuning.file import Choice, Entry, Tuning, key_of
from opgraft.pipeline.lower import problem_of
from opgraft.pipeline.options import Options
from opgraft.pipeline.planning import LoneFacts, lone_op


def entry(op, target, sizes, kernel, faster="opgraft", times=(10, 20), **knobs):
    """`times` are ours and the original's."""
    descriptor = named_or_detected(target) if isinstance(target, str) else target
    problem = problem_of(lone_op(op, sizes), descriptor, Options(), LoneFacts(True))
    key = key_of(op, problem, plan_by_rule(op, problem, descriptor).schedule, descriptor)
    return Entry(key, problem.tokens, faster, Choice(kernel, knobs), times[0], *times, "none")


def written(path, *entries):
    path.write_text(Tuning().with_entries(entries).to_json())
    return path
