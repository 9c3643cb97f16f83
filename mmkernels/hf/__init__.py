"""Patching, saving and loading of transformers models."""

from mmkernels.hf.families import register_family
from mmkernels.hf.families.base import Family, Layout
from mmkernels.hf.families.varying import VaryingGrids
from mmkernels.hf.loading import from_pretrained
from mmkernels.hf.options import Options
from mmkernels.hf.patching import patch, unpatch
from mmkernels.hf.report import Report
from mmkernels.hf.tuning import tune

__all__ = [
    "Family",
    "Layout",
    "Options",
    "Report",
    "VaryingGrids",
    "from_pretrained",
    "patch",
    "register_family",
    "tune",
    "unpatch",
]
