"""MammothModa's merger. Where it pools differs between families, so each family's `install_merger` places it."""

from transformers import PreTrainedModel

from mmkernels.hf.core.state import ModelState
from mmkernels.hf.core.structure import copies
from mmkernels.hf.families.base import Family
from mmkernels.hf.methods.method import Method
from mmkernels.hf.options import Options
from mmkernels.hf.report import Report

NAME = "visual_merger"  # the base model's attribute, on which users may set the window


class Merger(Method):
    option = "merge_window"

    def check(self, base: PreTrainedModel, family: Family, options: Options) -> None:
        if type(family).install_merger is not Family.install_merger:
            return
        try:
            copies(base, family.projector_path)
            family.stock_tokens_per_view()
        except AttributeError as error:
            raise ValueError(f"merge_window can't find the projector or the grid of {family.name}: {error}") from error

    def install(self, model: PreTrainedModel, state: ModelState, report: Report) -> None:
        family = state.family
        model.base_model.add_module(NAME, family.merger)
        family.install_merger(model.base_model)
        if family.merger.window != (1, 1):
            report.changes.append("merger: {} x {} windows before the projector".format(*family.merger.window))
            report.notes.append("pooling changes the model's answers; train with it, and use the patched processor")

    def remove(self, model: PreTrainedModel, family: Family) -> None:
        delattr(model.base_model, NAME)
