from collections.abc import Iterable
from operator import attrgetter

from torch import nn

from mmkernels.runtime.private_torch import hook_tables

_forward_of = attrgetter("forward")


class Snapshot:
    """Notices any change to some modules but to their weights: of a setting, a child, a hook, a class or a config.

    It lets a hot path skip its checks. Comparing runs no Python loop, so it costs a fraction of what they do.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = list(modules)
        configs = {id(config): config for module in self.modules if (config := vars(module).get("config")) is not None}
        self.tables = [vars(holder) for holder in (*self.modules, *configs.values())]
        self.tables += [module._modules for module in self.modules if module._modules]
        self.copies = [dict(table) for table in self.tables]
        self.hooks = hook_tables(self.modules)
        self.hook_counts, self.forwards = self._hook_counts(), self._forwards()

    def _hook_counts(self) -> list[int]:
        return list(map(len, self.hooks))

    def _forwards(self) -> list[object]:
        return list(map(_forward_of, map(type, self.modules)))

    def is_current(self) -> bool:
        try:
            is_same = self.tables == self.copies
        except (RuntimeError, ValueError):  # an attribute is now another tensor or array, which has no truth value
            return False
        return is_same and self._hook_counts() == self.hook_counts and self._forwards() == self.forwards
