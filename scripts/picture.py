"""Draws a finding or stored validations as an SVG file, as the README shows them.

python scripts/picture.py finding SCENARIO OUT.svg [--steps N]
python scripts/picture.py validation RESULT.json [MORE.json ...] OUT.svg
"""

import argparse
from pathlib import Path

import msgspec

import pdsim
from pdsim.core.files import write_atomic
from pdsim.report.html.lanes import lanes
from pdsim.report.html.svg import picture
from pdsim.report.html.validation import error_grid, paired_bars
from pdsim.report.html.wait_graph import wait_graph
from pdsim.study.validate.result import Validation


def finding_picture(scenario: str, steps: int) -> str:
    loaded = pdsim.load(scenario)
    finding = pdsim.run(loaded).result.finding
    if finding is None:
        raise SystemExit(f"{scenario} has no finding; give a counterexample from `pdsim fuzz`")
    graph = wait_graph(finding)
    figures = [graph, lanes(finding, steps, round(graph.width)) if graph else lanes(finding, steps)]
    title = f"{finding.verdict.capitalize()}: {loaded.description or Path(scenario).stem}"
    return picture(title, finding.summary, [figure for figure in figures if figure])


def validation_picture(paths: list[Path]) -> str:
    named = {path.stem: msgspec.json.decode(path.read_bytes(), type=Validation) for path in paths}
    first = next(iter(named.values()))
    title = f"Predicted against measured, on {first.hardware}"
    if len(named) == 1:
        return picture(title, paths[0].stem, [paired_bars(first.metrics, shares_a_scale=False)])
    key = "Each cell: predicted / measured (error). The band is the tolerance, or the spread of "
    return picture(title, key + "the real runs where that is larger.", [error_grid(named)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw a finding or validations as an SVG file.")
    parser.add_argument("kind", choices=["finding", "validation"])
    parser.add_argument("sources", nargs="+")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=12, help="of a finding's timeline")
    flags = parser.parse_args()
    if flags.out.suffix != ".svg":
        parser.error("the last argument is the file to write, and must end in .svg")
    if flags.kind == "finding":
        write_atomic(flags.out, finding_picture(flags.sources[0], flags.steps))
    else:
        write_atomic(flags.out, validation_picture(list(map(Path, flags.sources))))


if __name__ == "__main__":
    main()
