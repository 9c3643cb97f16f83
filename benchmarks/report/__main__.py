import json
from pathlib import Path

from benchmarks import measured
from benchmarks.machine import RESULTS
from benchmarks.report import charts, experiments, headline, speed

_INTRODUCTION = (
    "# Results\n\nWritten by `python -m benchmarks.report` from `benchmarks/results/`. A speed ratio is the peer's "
    "time over mmkernels', so below 1x mmkernels loses. It is the median over three or more fresh processes, followed "
    "by their range. [benchmarks.md](benchmarks.md) has the method."
)


def _between_marks(page: str, name: str, text: str) -> str:
    mark = f"<!-- {name} -->"
    before, _, after = page.split(mark)
    return f"{before}{mark}\n{text}\n{mark}{after}"


def main(root: Path = Path(__file__).parents[2], folder: Path = RESULTS) -> None:
    """Writes the pages and charts under `root` from the results files in `folder`."""
    runs = {path.stem: measured.read(path) for path in sorted(folder.glob("*.jsonl"))}
    sections, tables = [_INTRODUCTION], []
    for kind, results in runs.items():
        sections += speed.section(results)
        if rows := headline.rows(results):
            charts.speedups(rows, results.machine["hardware"], root / f"docs/{kind}.png")
            tables += [headline.speed_table(results), f"![Speed against stock and the fastest peer](docs/{kind}.png)"]
    for name, section in experiments.SECTIONS.items():
        if (path := folder / f"{name}.json").exists():
            sections += section(json.loads(path.read_bytes()))
    if (path := folder / "parity.json").exists():
        charts.curves(json.loads(path.read_bytes())["runs"], root / "docs/parity.png")
    (root / "docs/results.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    readme = (root / "README.md").read_text(encoding="utf-8")
    readme = _between_marks(readme, "headline", headline.summary(list(runs.values())))
    readme = _between_marks(
        readme, "speed", "\n\n".join(tables) or "No run is committed. `make peers bench` makes one."
    )
    (root / "README.md").write_text(readme, encoding="utf-8")


if __name__ == "__main__":
    main()
