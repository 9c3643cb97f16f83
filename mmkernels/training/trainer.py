"""transformers' Trainer with a stage's parameter groups, and a log of step time and peak memory."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from mmkernels.training.recipe import Stage
from mmkernels.training.stages import parameter_groups

COMPLETE = "complete"  # a file written last, so a checkpoint that a kill cut short is never resumed


class _Progress(TrainerCallback):
    def __init__(self) -> None:
        self.started = 0.0
        self.step_times: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize(args.device)
        self.step_times.append(time.perf_counter() - self.started)

    def on_save(self, args: Any, state: Any, *_: Any, **kwargs: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each rank writes its own random state
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", COMPLETE).touch()


class StageTrainer(Trainer):
    def __init__(self, stage: Stage, log_file: Path, **kwargs: Any) -> None:
        self.stage, self.log_file, self.progress = stage, log_file, _Progress()
        super().__init__(callbacks=[self.progress], **kwargs)
        self.optimizer: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer = kind(parameter_groups(self.model, self.stage, self.args.weight_decay), **options)
        return self.optimizer

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        loss, outputs = super().compute_loss(model, {**inputs, "use_cache": False}, return_outputs=True, **kwargs)
        if torch.is_grad_enabled() and not loss.requires_grad:  # a text-only batch, in a stage that trains only vision
            loss = loss.requires_grad_().clone()
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (times := self.progress.step_times):
            logs |= {"step_seconds": sum(times) / len(times), "peak_memory_mb": self._peak_bytes() / 1e6}
            times.clear()
        if self.is_world_process_zero():
            with self.log_file.open("a") as file:
                print(json.dumps({"stage": self.stage.name, "step": self.state.global_step, **logs}), file=file)
        super().log(logs, *args, **kwargs)

    def _peak_bytes(self) -> int:
        if self.args.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.args.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
