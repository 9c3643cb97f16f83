from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """What `patch` adds to a model. Checkpoints store exactly these fields."""

    merge_window: tuple[int, int] = (1, 1)
    visual_experts: bool = False
    prompt_cls: bool = False
    frame_positions: bool = False
    expert_output: bool = False
    expert_rank: int | None = None
    adapter_depth: int = 4
    labelled_loss: bool = False

    @property
    def methods(self) -> list[str]:
        """The options in use that change the maths or add weights."""
        in_use = {
            "merge_window": self.merge_window != (1, 1),
            "visual_experts": self.visual_experts,
            "prompt_cls": self.prompt_cls,
            "frame_positions": self.frame_positions,
        }
        return [name for name, is_on in in_use.items() if is_on]
