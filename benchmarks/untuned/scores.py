"""The file of scores, the bars that parmod's must reach, and the manual's tables of them."""

import csv
import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.untuned import held_out_tasks, tuning_tasks

DOCS = Path(__file__).parents[2] / "docs"
PUBLISHED, PAGE = DOCS / "results/untuned.csv", DOCS / "defaults.md"
LEAST_MEDIAN, LEAST_SCORE = 0.85, 0.6
NAMES = {"crossq": "CrossQ"}


class Run(NamedTuple):
    library: str
    agent: str
    task: str
    seed: int


def read(path: Path) -> dict[Run, float]:
    rows = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
    return {Run(row["library"], row["agent"], row["task"], int(row["seed"])): float(row["score"]) for row in rows}


def add(path: Path, run: Run, score: float) -> None:
    with path.open("a", newline="") as file:
        header = [] if file.tell() else [(*Run._fields, "score")]
        csv.writer(file, lineterminator="\n").writerows([*header, (*run, f"{score:.3f}")])


def _over_seeds(scores: dict[Run, float]) -> dict[tuple[str, ...], list[float]]:
    groups = defaultdict(list)
    for run, score in scores.items():
        groups[run.library, run.agent, run.task].append(score)
    return dict(groups)


def shortfalls(scores: dict[Run, float]) -> list[str]:
    return [
        f"{agent} on {task} scores {found}: it needs a median of {LEAST_MEDIAN}, and no seed under {LEAST_SCORE}."
        for (library, agent, task), found in _over_seeds(scores).items()
        if library == "parmod" and (median(found) < LEAST_MEDIAN or min(found) < LEAST_SCORE)
    ]


def _cell(groups: dict[tuple[str, ...], list[float]], agent: str, task: str, libraries: list[str]) -> str:
    found = [groups.get((library, agent, task), []) for library in libraries]
    if libraries == ["parmod"]:
        return f"{median(found[0]):.2f} ({min(found[0]):.2f})" if found[0] else ""
    return " / ".join(f"{median(scores):.2f}" if scores else "not run" for scores in found) if any(found) else ""


def _table(groups: dict[tuple[str, ...], list[float]], agents: list[str], libraries: list[str]) -> str:
    agents = [agent for agent in agents if any(key[0] in libraries and key[1] == agent for key in groups)]
    rows = [["Task", *(NAMES.get(agent, agent.upper()) for agent in agents)], ["---"] * (len(agents) + 1)]
    for task in (*tuning_tasks.TASKS, *held_out_tasks.TASKS):
        cells = [_cell(groups, agent, task.__name__, libraries) for agent in agents]
        if any(cells):
            rows.append([task.__name__ + ", held out" * (task in held_out_tasks.TASKS), *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def rewrite_page(agents: list[str]) -> None:
    text, groups = PAGE.read_text(), _over_seeds(read(PUBLISHED))
    for name, libraries in {"parmod": ["parmod"], "sb3": ["sb3", "sb3-vecnormalize"]}.items():
        table = _table(groups, agents, libraries)
        text = re.sub(f"(<!-- scores of {name} -->\n).*?(<!-- end -->)", f"\\1\n{table}\n\\2", text, flags=re.S)
    PAGE.write_text(text)
