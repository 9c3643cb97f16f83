"""Time to the first step of `mmkernels train`, and its peak memory, by the number of records.

python -m benchmarks.data_scale [--records 665 66500 665000] [--start tiny]

The data is one JSON list shaped like LLaVA's instruction mix: about 1.5 kB and five exchanges a record. Each size runs
twice, as a new run and as a resumed one. The smallest size shows what the libraries and the model take on their own.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMAGES = 1000
RECIPE = """
data = "data.json"
[trainer]
per_device_train_batch_size = 1
save_steps = 1
[[stages]]
name = "align"
train = ["projector"]
learning_rate = 1e-3
"""


def write_data(folder: Path, count: int) -> None:
    from PIL import Image

    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnop", k=draw.randint(2, 7))) for _ in range(1000)]
    questions, answers = ([" ".join(draw.choices(words, k=length)) for _ in range(1000)] for length in (10, 32))
    for number in range(IMAGES):
        Image.new("RGB", (640, 480), (number % 256, 99, 99)).save(folder / f"{number}.jpg")
    with (folder / "data.json").open("w") as file:
        for number in range(count):
            turns = []
            for _ in range(draw.randint(1, 9)):
                turns.append({"from": "human", "value": "<image>\n" * (not turns) + draw.choice(questions)})
                turns.append({"from": "gpt", "value": draw.choice(answers)})
            record = {"id": str(number), "image": f"{number % IMAGES}.jpg", "conversations": turns}
            file.write(("," if number else "[") + json.dumps(record) + "\n")
        file.write("]")


def train_one_step(folder: Path, start: str) -> None:
    """In a process of its own, which stops at the first checkpoint and leaves its figures in the folder."""
    from mmkernels.cli import main
    from mmkernels.training.trainer import StageTrainer

    take_step, figures = StageTrainer.training_step, {}

    def measured_step(trainer: StageTrainer, *args: object, **kwargs: object) -> object:
        if figures:
            (folder / "figures.json").write_text(json.dumps(figures))
            raise KeyboardInterrupt
        loss = take_step(trainer, *args, **kwargs)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        figures.update(clock=time.time(), cpu_seconds=round(time.process_time(), 1), peak_mb=round(peak_bytes / 1e6))
        return loss

    StageTrainer.training_step = measured_step
    assert main(["train", str(folder / "recipe.toml"), "--start", start, "--output", str(folder / "run")]) == 130


def measure(folder: Path, start: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.data_scale", "--start", start, "--train-in", str(folder)]
    started, result = time.time(), subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr[-3000:])
    figures = json.loads((folder / "figures.json").read_text())
    return {"seconds": round(figures.pop("clock") - started, 1), **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, nargs="+", default=[665, 66_500, 665_000])
    parser.add_argument("--start", default="tiny", help="the model, as mmkernels train takes it")
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train_in:
        return train_one_step(arguments.train_in, arguments.start)
    rows = []
    for count in arguments.records:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "recipe.toml").write_text(RECIPE)
            write_data(folder, count)
            size = {"records": count, "file_mb": round((folder / "data.json").stat().st_size / 1e6)}
            rows.append(size | {run: measure(folder, arguments.start) for run in ("new", "resumed")})
            print(rows[-1], flush=True)

    from benchmarks import machine  # only now: a child's peak memory starts from its parent's

    machine.save("data_scale", {"start": arguments.start, "sizes": rows})


if __name__ == "__main__":
    main()
