"""`patch` and `unpatch`. All checks and all new weights come first, so a refusal leaves the model as it was."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel, ProcessorMixin

from mmkernels.hf import adapters, saving
from mmkernels.hf.core.overrides import restore
from mmkernels.hf.core.private_transformers import extend_parallel_plan, set_source_name, source_name
from mmkernels.hf.core.state import STATE, ModelState, state_of
from mmkernels.hf.families import family_of
from mmkernels.hf.families.base import Family
from mmkernels.hf.methods import experts, forwards, merger, positions, prompt_cls, soft_prompts
from mmkernels.hf.methods.method import Method
from mmkernels.hf.options import Options
from mmkernels.hf.processing import placeholders, unsaved
from mmkernels.hf.report import Report
from mmkernels.hf.speed import install as speed
from mmkernels.hf.speed import loss
from mmkernels.ops.merge.geometry import as_window

# In the order of installation, so later ones wrap earlier ones.
_METHODS = (merger.Merger(), experts.Experts(), prompt_cls.PromptCls(), positions.FramePositions())
_FLAGS = ("visual_experts", "prompt_cls", "frame_positions", "expert_output", "labelled_loss")
# While the key is on, these options describe weights that the model has.
_FIXED_BY = {
    "visual_experts": ("visual_experts", "expert_rank"),
    "expert_output": ("expert_output",),
    "prompt_cls": ("prompt_cls", "adapter_depth"),
}

adapters.FOLLOWERS.append(soft_prompts.follow)


def patch(
    model: nn.Module,
    processor: ProcessorMixin | None = None,
    *,
    merge_window: int | Sequence[int] | None = None,
    visual_experts: bool | None = None,
    prompt_cls: bool | None = None,
    frame_positions: bool | None = None,
    expert_output: bool | None = None,
    expert_rank: int | None = None,
    adapter_depth: int | None = None,
    labelled_loss: bool | None = None,
    kernels: Collection[str] | None = None,
    cuda_graphs: bool | int | None = None,
) -> Report:
    """Give one transformers model, and its processor, the fused kernels and the chosen methods, in place.

    With no options (window 1, all else off) only speed changes. On a model that is already patched, an option that
    is left out stays as it is.

    Args:
        model: Any transformers model, also inside PEFT's, DDP's or torch.compile's wrapper.
        processor: Its processor, which then follows the merger and marks the prompt.
        merge_window: Mean-pool each window of visual tokens before the projector.
        visual_experts: Give visual tokens their own Q, K and V weights, starting as copies.
        prompt_cls: Replace the tower's CLS by a token made from the prompt.
        frame_positions: Let all tokens of one view or frame share a position.
        expert_output: Give the output projection an expert too.
        expert_rank: Make each expert a low-rank addition to the text weight.
        adapter_depth: The number of linear layers in the prompt adapter, 4 by default.
        labelled_loss: In a training step, compute the LM head only where there is a label, and return no logits.
        kernels: The kinds of speed-up to use, of "attention", "norm", "mlp" and "linear"; all by default.
        cuda_graphs: Replay the tower's inference as CUDA graphs, which hold at most 1 GiB, or this many bytes.

    Returns:
        What runs, and why the rest doesn't.
    """
    model = _unwrap(model)
    state = state_of(model) or _new_state(model)
    changes = {
        "merge_window": None if merge_window is None else as_window(merge_window),
        "visual_experts": visual_experts,
        "prompt_cls": prompt_cls,
        "frame_positions": frame_positions,
        "expert_output": expert_output,
        "expert_rank": expert_rank,
        "adapter_depth": adapter_depth,
        "labelled_loss": labelled_loss,
    }
    before, chosen = state.current_options(), state.speed.changed(kernels, cuda_graphs)
    options = replace(before, **{name: value for name, value in changes.items() if value is not None})  # type: ignore[arg-type]
    links_processor = processor is not None and bool(state.family.inputs)
    if links_processor and not isinstance(processor, ProcessorMixin):
        raise TypeError(f"processor must be the model's AutoProcessor, got {type(processor).__name__}")
    if options.labelled_loss is True and "labelled_loss" not in state.family.unsupported:
        loss.check(model)
    _set_options(model, state, options)

    state.speed = chosen
    if replace(options, labelled_loss=before.labelled_loss) != before:
        set_source_name(model.config, unsaved.FOLDER if options.methods else state.source)
    if links_processor:
        state.chat = placeholders.link(processor, state.family)
    return _install(model, state)


def add_weights(model: PreTrainedModel, options: Options) -> None:
    """Give a model the modules that a checkpoint with these options fills. `patch` must follow once it is loaded."""
    _set_options(model, state_of(model) or _new_state(model), options)


def unpatch(model: nn.Module, processor: ProcessorMixin | None = None, *, discard_weights: bool = False) -> None:
    """Restore stock behaviour.

    Args:
        model: A model, patched or not.
        processor: Its processor.
        discard_weights: Drop trained experts and a trained prompt adapter, which is otherwise refused.
    """
    model = _unwrap(model)
    if (state := state_of(model)) is not None:
        family, methods = state.family, _methods_in(model, state.current_options())
        if not discard_weights:
            trained = sorted(name for method in methods for name in method.trained(model.base_model, family))
            if trained:
                raise ValueError(
                    f"unpatch would drop the trained weights of {', '.join(trained)}; "
                    "save the model first if you need them, then pass discard_weights=True"
                )
        for method in methods:
            method.remove(model, family)
        for module in model.modules():
            restore(module)
        if source_name(model.config) == unsaved.FOLDER:
            set_source_name(model.config, state.source)
        family.set_options(Options())  # for a processor that stays linked
        delattr(model, STATE)
    placeholders.unlink(processor)


def _unwrap(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside PEFT's, DDP's or torch.compile's wrapper."""
    while isinstance(model, nn.Module) and not isinstance(model, PreTrainedModel):
        if hasattr(type(model), "get_base_model"):
            model = model.get_base_model()  # type: ignore[operator]
        elif len(children := list(model.children())) == 1:
            model = children[0]
        else:
            break
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    return model


def _new_state(model: PreTrainedModel) -> ModelState:
    if any(STATE in vars(module) for module in model.modules()):
        raise ValueError("a part of this model is patched on its own; unpatch that part first")
    return ModelState(family_of(model), speed.Speed(), source_name(model.config))


def _methods_in(model: PreTrainedModel, options: Options) -> list[Method]:
    """A merger stays at window 1, so that its window can still be set."""
    in_use = {*options.methods, "merge_window"} if hasattr(model.base_model, merger.NAME) else options.methods
    return [method for method in _METHODS if method.option in in_use]


def _check_options(family: Family, options: Options) -> None:
    for name in _FLAGS:
        if not isinstance(getattr(options, name), bool):
            raise TypeError(f"{name} must be True or False, got {getattr(options, name)!r}")
    for name, reason in family.unsupported.items():
        if name in options.methods or getattr(options, name, None) is True:
            raise ValueError(f"{family.name} does not support {name}: {reason}")
    before = family.options
    for name in [name for flag, names in _FIXED_BY.items() if getattr(before, flag) for name in names]:
        if getattr(options, name) != getattr(before, name):
            raise ValueError(f"changing {name} would drop weights that the model has; call unpatch first")
    if (options.expert_output or options.expert_rank is not None) and not options.visual_experts:
        raise ValueError("expert_output and expert_rank need visual_experts=True")


def _set_options(model: PreTrainedModel, state: ModelState, options: Options) -> None:
    base, family, methods = model.base_model, state.family, _methods_in(model, options)
    _check_options(family, options)
    if methods:
        forwards.check(base, family)
    for method in methods:
        method.check(base, family, options)
    additions = [addition for method in methods for addition in method.new_modules(base, family, options)]

    for owner, name, module in additions:
        owner.add_module(name, module)
    family.set_options(options)
    if options.visual_experts:
        extend_parallel_plan(model, experts.parallel_styles(model, family))
    setattr(model, STATE, state)


def _install(model: PreTrainedModel, state: ModelState) -> Report:
    family, options = state.family, state.family.options
    report, methods = Report(family.name, options), _methods_in(model, options)
    for module in model.modules():
        restore(module)
    speed.install(model, state.speed, report)
    if options.labelled_loss:
        loss.install(model, report)
    for method in methods:
        method.install(model, state, report)
    if methods or (family.inputs and forwards.may_have_peers()):
        forwards.install(model, state, has_methods=bool(methods))
    saving.install(model)
    return report
