"""What mmkernels needs of transformers that has no public name."""

from transformers.utils import output_capturing

ATTENTION_NAME = "_attn_implementation"  # the config's attribute


def attention_name(config: object) -> str | None:
    """The attention implementation that the user chose, or that transformers chose for them."""
    return getattr(config, ATTENTION_NAME, None)


def is_output_recorder(hook: object) -> bool:
    """Whether this is a hook by which transformers collects hidden states or attentions. Those change nothing."""
    return getattr(hook, "__module__", "") == output_capturing.__name__


def is_recording_outputs() -> bool:
    """Whether those hooks are collecting for a call that is running. If that can't be told, they may be."""
    collector = getattr(output_capturing, "_active_collector", None)
    return collector is None or bool(collector.get())
