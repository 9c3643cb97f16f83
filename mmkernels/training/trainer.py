"""transformers' Trainer with a stage's parameter groups, a log, and checkpoints that are whole and not diverged."""

import json
import math
import resource
import shutil
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from mmkernels.training.files import flush, writing
from mmkernels.training.folder import COMPLETE, checkpoints
from mmkernels.training.recipe import Stage
from mmkernels.training.stages import parameter_groups

# Weights can blow up and stay finite: norms then hide them from the loss, or the loss is merely huge.
_MOST_GROWTH = 10  # of a tensor's root mean square within a stage, counted from at least 1
_WORST_LOSS = 5  # times the greater of a uniform guess's loss and the first batch's


class _Steps(TrainerCallback):
    def __init__(self) -> None:
        self.started = 0.0
        self.times: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, *_: Any, **kwargs: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize(args.device)
        self.times.append(time.perf_counter() - self.started)


class StageTrainer(Trainer):
    def __init__(self, stage: Stage, log_file: Path, **kwargs: Any) -> None:
        self.stage, self.log_file, self.steps = stage, log_file, _Steps()
        super().__init__(callbacks=[self.steps], **kwargs)
        self.optimizer: Any
        # Trainer would delete old checkpoints before the new one is marked complete, and count broken ones.
        self.kept_checkpoints, self.args.save_total_limit = self.args.save_total_limit, None
        self.first_sizes = self._weight_sizes()
        self.last_batch: dict[str, Any] | None = None
        self.usual_loss = math.log(self.model.config.get_text_config().vocab_size)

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

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(model, inputs, *args, **kwargs)
        if not math.isfinite(value := float(loss)):
            self._stop(f"the loss is {value}", self.state.global_step + 1)
        if self.last_batch is None:
            self.usual_loss = max(self.usual_loss, value * self.args.gradient_accumulation_steps)
        self.last_batch = inputs
        return loss

    def _stop(self, reason: str, step: int) -> NoReturn:
        kept = checkpoints(Path(self.args.output_dir))
        raise ValueError(
            f"stage {self.stage.name!r} diverged at step {step}: {reason}. "
            + (f"The last good checkpoint is {kept[-1]}. " if kept else "")
            + f"Try a learning_rate below {self.stage.learning_rate:g}"
        )

    @torch.no_grad()
    def _weight_sizes(self) -> dict[str, float]:
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        return {name: float(weight.norm()) / math.sqrt(max(weight.numel(), 1)) for name, weight in trained.items()}

    @torch.no_grad()
    def check_weights(self) -> None:
        """The last update has not been through a forward pass yet, so it gets one here."""
        for name, size in self._weight_sizes().items():
            if not size < _MOST_GROWTH * max(1, self.first_sizes.get(name, 1)):
                self._stop(f"the values of {name} are about {size:.3g}", self.state.global_step)
        if self.last_batch is not None:
            was_training = self.model.training
            with self.compute_loss_context_manager():
                loss = float(self.compute_loss(self.model.eval(), self._prepare_inputs(self.last_batch)))
            self.model.train(was_training)
            if not loss < _WORST_LOSS * self.usual_loss:
                self._stop(f"the loss is {loss:g}", self.state.global_step)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.check_weights()
        self.accelerator.wait_for_everyone()  # every rank found the weights good
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        with writing(folder):
            super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()  # each rank writes its own random state
        if self.args.should_save:
            with writing(folder):
                flush(folder)
                (folder / COMPLETE).touch()
            for old in checkpoints(folder.parent)[: -self.kept_checkpoints] if self.kept_checkpoints else []:
                if old.name != Path(self.state.best_model_checkpoint or "").name:
                    (old / COMPLETE).unlink()
                    shutil.rmtree(old)

    def save_result(self, result: Path) -> None:
        """Save the stage's model, and only then delete its checkpoints."""
        self.check_weights()
        self.accelerator.wait_for_everyone()
        draft = Path(self.args.output_dir, "partial")
        if self.is_world_process_zero():
            shutil.rmtree(draft, ignore_errors=True)
        with writing(draft):
            self.save_model(str(draft))
        self.accelerator.wait_for_everyone()
        if self.is_world_process_zero():
            with writing(result):
                flush(draft)
                draft.rename(result)
            for old in draft.parent.glob("checkpoint-*"):
                shutil.rmtree(old)
        self.accelerator.wait_for_everyone()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and (times := self.steps.times):
            logs |= {"step_seconds": sum(times) / len(times), "peak_memory_mb": self._peak_bytes() / 1e6}
            times.clear()
        if not logs.get("eval_loss", 0) < (_WORST_LOSS * self.usual_loss if self.last_batch else math.inf):
            self._stop(f"the held-out loss is {logs['eval_loss']:g}", self.state.global_step)
        if self.is_world_process_zero():
            with writing(self.log_file), self.log_file.open("a") as file:
                print(json.dumps({"stage": self.stage.name, "step": self.state.global_step, **logs}), file=file)
        super().log(logs, *args, **kwargs)

    def _peak_bytes(self) -> int:
        if self.args.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.args.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
