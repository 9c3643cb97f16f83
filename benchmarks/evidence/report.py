"""Writes the tables of docs/evidence.md, and its chart, from the results: `python -m benchmarks.evidence.report`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.evidence.pictures import WORDS_A_PAGE
from benchmarks.evidence.scores import Score, mean, results
from benchmarks.report.text import table, with_range

DOCS = Path(__file__).parents[2] / "docs"
TASKS = {"objects": "Naming objects", "words": "Reading words"}
WINDOWS = {"1 x 2": 32, "2": 16, "4": 4}  # and the tokens that each leaves
ALL_PAGES = ("test", "other pages")
_AGAINST_ORIGINAL = ("Pictures", "Unmerged", "Window 2, distilled", "Share kept")


def _window(window: str) -> str:
    return f"window-{window.replace(' ', '-')}"


def _cell(score: Score) -> str:
    seeds = ", ".join(f"{value:.2f}" for value in score.by_seed())
    return score.estimate().text() + (f"; seeds {seeds}" if len(score.found) > 1 else "")


def _cells(name: str, part: str = "test") -> list[str]:
    return [_cell(Score.of(name, task, [part])) for task in TASKS]


def _against_original(title: str, original: Score, distilled: Score) -> list[str]:
    kept = distilled.share_of(original).text(".0%")
    return [title, str(len(original.wanted)), _cell(original), _cell(distilled), kept]


def _target_scores(task: str, parts: Sequence[str]) -> tuple[Score, Score]:
    return Score.of("original", task, parts), Score.of("target", task, parts)


def target() -> str:
    questions = [
        (TASKS["objects"], "objects", ["test"]),
        (TASKS["words"], "words", ALL_PAGES),
        ("The text's color, never asked in training", "color", ["other pages"]),
        *[(f"{title}, five views", task, ["five views"]) for task, title in TASKS.items()],
    ]
    rows = [_against_original(title, *_target_scores(task, parts)) for title, task, parts in questions]
    return table(["Question", *_AGAINST_ORIGINAL], rows)


def crowding() -> str:
    scores = _target_scores("words", ALL_PAGES)
    rows = [
        _against_original(str(count), *[score.with_words(count) for score in scores]) for count in WORDS_A_PAGE["test"]
    ]
    return table(["Words on the page", *_AGAINST_ORIGINAL], rows)


def cost() -> str:
    run = results("target")[0]
    counts = [f"{run[name]:,}" for name in ("pictures", "questions", "steps", "cores")]
    return table(["Pictures", "Questions", "Steps", "Cores", "Minutes"], [[*counts, f"{run['seconds'] / 60:.1f}"]])


def windows() -> str:
    rows = [["Unmerged", "64", *_cells("original")]]
    for window, tokens in WINDOWS.items():
        rows.append([f"Window {window}, untrained", str(tokens), *_cells(f"untrained-{_window(window)}")])
        rows.append([f"Window {window}, distilled", str(tokens), *_cells(_window(window))])
        if window != "2":
            rows.append([f"Window {window}, distilled at window 2", str(tokens), *_cells("window-2", f"at {window}")])
    rows.append(["Half-size image, untrained", "16", *_cells("untrained-half-size-image")])
    rows.append(["Half-size image, distilled", "16", *_cells("half-size-image")])
    return table(["Model", "Tokens", *TASKS.values()], rows)


def changes() -> str:
    titles = {
        "projector-only": "No experts: only the projector trains",
        "language-model": "No experts: the language model trains too",
        "shared-positions": "Shared positions",
        "half-size-image": "A half-size image in place of the merger",
    }
    rows = []
    for name, title in titles.items():
        pairs = [(Score.of(name, task), Score.of("window-2", task)) for task in TASKS]
        rows.append([title, str(len(results(name))), *[own.minus(base).text("+.2f") for own, base in pairs]])
    return table(["Change from window 2 with experts", "Seeds", *TASKS.values()], rows)


def text() -> str:
    titles = {
        "window-2": "Projector and experts",
        "projector-only": "Projector",
        "language-model": "Projector and language model",
    }
    rows = []
    for name, title in titles.items():
        seeds = [result["text"] for result in results(name)]
        rise, changed = (
            mean([statistics.mean(passage) for passage in zip(*[seed[figure] for seed in seeds], strict=True)])
            for figure in ("loss_rise", "changed")
        )
        rows.append([title, rise.text(".3f"), changed.text(".1%")])
    return table(["What trains", "Rise of the loss, nats a token", "Likeliest next tokens that change"], rows)


def prompt_cls() -> str:
    rows = []
    for share, tokens in (("half", 8), ("quarter", 4)):
        without, with_cls = (Score.of(f"{share}-{side}-cls", "regions") for side in ("no", "prompt"))
        rows.append([f"{tokens} of 16", _cell(without), _cell(with_cls), with_cls.minus(without).text("+.2f")])
    return table(["Tokens", "No CLS", "Prompt CLS", "Difference"], rows)


def _speed_rows() -> Iterator[list[str]]:
    for name, title in (("smolvlm", "SmolVLM-256M"), ("llava", "LLaVA, 0.5B, random weights")):
        rounds = results(f"speed-{name}")[0]["rounds"]
        before, after = ([each[form] for each in rounds] for form in ("unmerged", "merged"))
        gains = [each["unmerged"]["seconds"] / each["merged"]["seconds"] for each in rounds]
        yield [
            title,
            f"{statistics.median(each['tower_seconds'] / each['seconds'] for each in before):.0%}",
            f"{before[0]['tokens']} to {after[0]['tokens']}",
            " to ".join(f"{statistics.median(each['seconds'] for each in form):.2f}" for form in (before, after)),
            with_range(gains),
            " to ".join(f"{form[0]['cache_bytes'] / 1e6:.1f}" for form in (before, after)),
        ]


def speed() -> str:
    header = ["Model", "Tower's share", "Visual tokens", "First token, CPU seconds", "Gain", "KV cache, MB"]
    return table(header, list(_speed_rows()))


TABLES = (target, cost, crowding, windows, changes, text, prompt_cls, speed)


def with_tables(page: str) -> str:
    """The page, with each table between the two marks that name it."""
    for make in TABLES:
        mark = f"<!-- {make.__name__} -->"
        before, _, after = page.split(mark)
        page = f"{before}{mark}\n{make()}\n{mark}{after}"
    return page


def chart() -> Figure:
    full, short = (results(name)[0]["steps"] for name in ("target", "window-2"))
    lines = {  # each line's experiments with their tokens, its style, and a sideways shift that keeps the bars apart
        "unmerged": ({"original": 64}, "ks", 1),
        f"distilled, {full} steps": ({"target": 16}, "C3D", 0.88),
        f"plain, {short} steps": ({_window(window): tokens for window, tokens in WINDOWS.items()}, "C0o-", 1),
        "untrained": ({f"untrained-{_window(window)}": tokens for window, tokens in WINDOWS.items()}, "C7o--", 1.05),
        f"half-size image, {short} steps": ({"half-size-image": 16}, "C2^", 1.14),
    }
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (task, title) in zip(figure.subplots(1, 2, sharey=True), TASKS.items(), strict=True):
        for label, (points, style, shift) in lines.items():
            values, lows, highs = zip(*[Score.of(name, task).estimate() for name in points], strict=True)
            places = [tokens * shift for tokens in points.values()]
            (line,) = axes.plot(places, values, style, label=label)
            axes.vlines(places, lows, highs, color=line.get_color(), linewidth=1)
        axes.axhline(Score.of("original", task).estimate().value, color="black", linewidth=0.6, linestyle=":")
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks := [64, *WINDOWS.values()], [str(tick) for tick in ticks])
        axes.set(title=title, xlabel="visual tokens", ylim=(-0.02, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("SmolVLM-256M's score")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    page = DOCS / "evidence.md"
    page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    chart().savefig(DOCS / "evidence.png", dpi=100)
