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
        flags = ("visual_experts", "prompt_cls", "frame_positions")
        return ["merge_window"] * (self.merge_window != (1, 1)) + [name for name in flags if getattr(self, name)]
