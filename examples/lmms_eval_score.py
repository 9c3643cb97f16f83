"""Score a patched model in lmms-eval: python examples/lmms_eval_score.py [MODEL [TASK...]]

With no task it makes a small local one, naming the colour of a square. Needs `pip install lmms-eval`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from lmms_eval.api.model import lmms
from lmms_eval.evaluator import simple_evaluate
from lmms_eval.tasks import TaskManager
from PIL import Image

import mmkernels

TASK = """
task: colours
dataset_path: json
dataset_kwargs:
  data_files:
    test: {data}
test_split: test
output_type: generate_until
doc_to_visual: !function colours.doc_to_visual
doc_to_text: "What colour is this? Answer in one word."
doc_to_target: colour
generation_kwargs:
  max_new_tokens: 4
metric_list:
  - {{metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true, ignore_punctuation: true}}
"""
VISUAL = "from PIL import Image\ndef doc_to_visual(doc): return [Image.new('RGB', (64, 64), doc['colour'])]\n"


class Patched(lmms):
    """Loads stock checkpoints, and those saved with a merger, experts or a prompt CLS."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model, self.processor = mmkernels.from_pretrained(name)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")

    def answer(self, images: list[Image.Image], question: str, max_new_tokens: int) -> str:
        content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = self.processor.apply_chat_template([{"role": "user", "content": content}], **options)
        ids = self.model.generate(**inputs.to(self.model.device, self.model.dtype), max_new_tokens=max_new_tokens)
        return self.processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def generate_until(self, requests: list[Any]) -> list[str]:
        return [
            self.answer(to_visual(self.task_dict[task][split][doc]), question, options.get("max_new_tokens", 64))
            for question, options, to_visual, doc, task, split in (request.args for request in requests)
        ]

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise NotImplementedError("this example scores generation tasks")

    generate_until_multi_round = loglikelihood


name, *tasks = sys.argv[1:] or ["HuggingFaceTB/SmolVLM-256M-Instruct"]
with tempfile.TemporaryDirectory() as folder:
    data = Path(folder, "colours.jsonl")
    data.write_text("\n".join(json.dumps({"colour": colour}) for colour in ("red", "green", "blue")))
    Path(folder, "colours.yaml").write_text(TASK.format(data=json.dumps(str(data))))
    Path(folder, "colours.py").write_text(VISUAL)
    manager = TaskManager(include_path=folder, include_defaults=bool(tasks))
    print(simple_evaluate(model=Patched(name), tasks=tasks or ["colours"], task_manager=manager)["results"])
