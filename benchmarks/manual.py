"""Puts the stored figures into docs/performance.md, and draws the README's chart.

python benchmarks/manual.py
"""

from __future__ import annotations

import re
from pathlib import Path

from chart import MOST_BARS, draw
from results import Row, Table, load

FIGURES = Path(__file__).parents[1] / "docs/figures"
PAGE = FIGURES.parent / "performance.md"
TABLE = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
"""Where the table of a JSON file stands."""
HEADLINES = {
    "H100: generate, Llama-3.2-1B": ("generate-cuda", "batch 1, greedy", "transformers 5.17"),
    "H100: decode step, Llama-3.2-1B": ("decode-cuda", "1B, batch 1, cache 256", "torch.compile"),
    "H100: decode step, Qwen3 experts": ("experts-cuda", "12 layers, batch 1", "torch.compile"),
    "H100: prompt of 2,048 tokens": ("whole_models-cuda", "prefill", "torch.compile"),
    "CPU: generate, SmolLM2-135M": ("generate-cpu", "batch 1, greedy", "transformers 5.27"),
    "CPU: a token in bf16, Llama-3.2-1B": ("cpu_decode-cpu", "Llama-3.2-1B", "llama.cpp"),
    "CPU: a token in int4, Llama-3.2-1B": ("quantised-cpu", "int4", "llama.cpp"),
    "CPU: a token, SmolLM2-135M in ONNX": ("onnx-llms-cpu", "fp32, a token", "onnxruntime"),
}
"""For each bar of the README's chart: a file, a part of a row's name, and that row's peer."""


def markdown(table: Table) -> str:
    """A long table is shown by its summary."""
    rows = table.summary if len(table.rows) > MOST_BARS else [*table.rows, *table.summary]
    columns = {
        "Work": [row.name for row in rows],
        "Time": [row.note for row in rows],
        "Speed-up": [f"{row.ratio:.2f}x" if row.has_peer else "" for row in rows],
        "Of the bandwidth": [f"{row.share:.0%}" if row.share else "" for row in rows],
    }
    shown = {head: cells for head, cells in columns.items() if any(cells)}
    rule = ["---", "---", "--:", "--:"][: len(shown)]
    lines = (
        f"| {' | '.join(cells)} |" for cells in (shown, rule, *zip(*shown.values(), strict=True))
    )
    return "\n".join([f"{table.machines}:", "", *lines])


def with_tables(page: str) -> str:
    def filled(place: re.Match[str]) -> str:
        table = markdown(load(FIGURES / f"{place[1]}.json"))
        return f"<!-- {place[1]} -->\n\n{table}\n\n<!-- end -->"

    return TABLE.sub(filled, page)


def headlines() -> Table:
    rows = []
    for name, (file, part, peer) in HEADLINES.items():
        row = next(row for row in load(FIGURES / f"{file}.json").rows if part in row.name)
        rows.append(Row(name, row.ratio, f"beside {peer}"))
    return Table("", "Speed-up. transformers has a compiled step. The CPU has AVX2", "", rows)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
    draw(headlines(), FIGURES / "headlines.svg")
