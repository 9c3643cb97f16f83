from dataclasses import dataclass, field

from mmkernels.hf.options import Options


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
