"""Modules that own parameters. Each `from_...` constructor shares the parameters of the layer it replaces."""

from mmkernels.nn.attention import PrefixAttention
from mmkernels.nn.merger import VisualMerger
from mmkernels.nn.prompt import PromptAdapter
from mmkernels.nn.routed import LowRankExpert, RoutedLinear, RoutedQKV

__all__ = ["LowRankExpert", "PrefixAttention", "PromptAdapter", "RoutedLinear", "RoutedQKV", "VisualMerger"]
