"""Benchmarks with given times, for tests of what is made of them."""

from opgraft.report import Report, Site
from opgraft.report.benchmark import Benchmark, Measurement, Timing

GRAFTED = Report("h100", "profitable", [Site("linear", "head", True, "it pays", None, "bf16[1]")])


def measurement(ours, theirs, report=GRAFTED, parts=(), **more):
    timings = Timing("opgraft", [*ours], 10**6, [*parts]), Timing("torch eager", [*theirs], 10**6)
    return Measurement("One call", timings[0], [timings[1]], report, "The results agree.", **more)


def benchmark_of(call, generate=None):
    return Benchmark("a CPU", 10, call, generate, "Adopt it.")
