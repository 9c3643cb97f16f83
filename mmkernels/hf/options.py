from dataclasses import dataclass, field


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


@dataclass
class Report:
    """What `patch` did. `new_modules` names the modules with new weights, as PEFT's `modules_to_save` takes them."""

    family: str
    options: Options
    changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    new_modules: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"  {change}" for change in self.changes] + [f"  note: {note}" for note in self.notes]
        return "\n".join([f"mmkernels patched {self.family}", *lines])
