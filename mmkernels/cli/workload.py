"""The user's model and an example input for it, as `bench` and `tune` take them from the command line."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

import mmkernels
from mmkernels.cli import common, made_up

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from mmkernels.hf.options import Options

PHOTO = Path(__file__).with_name("astronaut.jpg")  # Eileen Collins, by NASA; public domain
PHOTO_EDGE = 1024  # SmolVLM's processor would enlarge the photo to 17 views, and a laptop would take minutes
PROMPT = "What is this person wearing?"
_KERNELS = ("attention", "norm", "mlp", "linear")
_SPEED = ("kernels", "cuda_graphs", "labelled_loss")
_METHOD_FLAGS = ("visual_experts", "prompt_cls", "frame_positions", "expert_output")
_METHOD_SIZES = ("merge_window", "expert_rank", "adapter_depth")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """All but the model and the device."""
    parser.add_argument(
        "--image", "--images", nargs="+", action="extend", default=[], metavar="FILE", help="default: one photo"
    )
    parser.add_argument("--prompt", help="for a model with a chat template")
    parser.add_argument(
        "--text-tokens",
        type=common.positive,
        help="made-up tokens in place of a prompt; default: 512, or 32 with images",
    )
    parser.add_argument("--batch-size", type=common.positive, default=1)
    parser.add_argument("--random-weights", action="store_true", help="needs only the model's config.json")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: 16 bits on a GPU, float32 on a CPU"
    )
    parser.add_argument("--attn-implementation", metavar="NAME", help="as in transformers, e.g. flash_attention_2")
    speed = parser.add_argument_group("patch's options that keep the maths")
    speed.add_argument(
        "--kernels", nargs="*", metavar="KIND", help=f"any of {', '.join(_KERNELS)}; default: all of them"
    )
    for flag in ("--cuda-graphs", "--labelled-loss"):
        speed.add_argument(flag, action="store_true", default=None)
    methods = parser.add_argument_group("patch's options that change the maths or add weights")
    for name in _METHOD_FLAGS:
        methods.add_argument(f"--{name.replace('_', '-')}", action="store_true", default=None)
    for name in _METHOD_SIZES:
        methods.add_argument(f"--{name.replace('_', '-')}", type=common.positive, metavar="N")


def patch_options(arguments: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """`patch`'s keywords that keep the maths, and the others. A checkpoint's own options are the defaults."""
    saved = _config(arguments.model)[1]
    defaults = asdict(type(saved)())
    chosen = {name: value for name, value in asdict(saved).items() if value != defaults[name]}
    for name in (*_SPEED, *_METHOD_FLAGS, *_METHOD_SIZES):
        if (value := getattr(arguments, name)) is not None:
            chosen[name] = value
    if "kernels" in chosen:
        chosen["kernels"] = sorted({kind for word in chosen["kernels"] for kind in word.split(",") if kind})
        if unknown := [kind for kind in chosen["kernels"] if kind not in _KERNELS]:
            raise ValueError(f"--kernels takes {', '.join(_KERNELS)}; got {', '.join(unknown)}")
    speed = {name: chosen.pop(name) for name in _SPEED if name in chosen}
    return speed, chosen


def _config(name: str) -> tuple["PreTrainedConfig", "Options"]:
    """The stock config, and the options that the checkpoint was saved with."""
    from transformers import AutoConfig

    import mmkernels.training.model  # noqa: F401  # registers the reference model
    from mmkernels.hf.checkpoint import take_options

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config, take_options(config)


def load(arguments: argparse.Namespace) -> tuple["PreTrainedModel", Any]:
    """The stock model on its device, and its processor, which is None if there is none."""
    from mmkernels.hf.core.private_transformers import with_new_weights
    from mmkernels.hf.loading import load_processor, model_class

    config, device = _config(arguments.model)[0], arguments.device
    options = {"dtype": getattr(torch, arguments.dtype) if arguments.dtype else _usual_dtype(device)}
    if arguments.attn_implementation:
        options["attn_implementation"] = arguments.attn_implementation
    processor = load_processor(arguments.model, {})
    if arguments.random_weights:
        torch.manual_seed(0)
        with device:
            model = with_new_weights(model_class(config), config, **options)
    else:
        model = model_class(config).from_pretrained(arguments.model, config=config, **options).to(device)
    images: Any = getattr(processor, "image_processor", None)
    if (
        not arguments.image
        and hasattr(images, "max_image_size")
        and (images.size.get("longest_edge") or 0) > PHOTO_EDGE
    ):
        images.size["longest_edge"] = PHOTO_EDGE
    return model.eval(), processor


def _usual_dtype(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def example_inputs(model: "PreTrainedModel", processor: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for the model's forward. They come from the processor if it has a chat template, or else are made up."""
    takes_images, batch = made_up.takes_images(model), arguments.batch_size
    if arguments.image and not takes_images:
        raise ValueError(f"--image was given, but {type(model).__name__} takes no images")
    if arguments.prompt is not None and arguments.text_tokens:
        raise ValueError("give --prompt or --text-tokens, not both")
    images = [mmkernels.load_image(path) for path in arguments.image or [PHOTO] * takes_images]
    can_chat = model.can_generate() and getattr(processor, "chat_template", None)
    if can_chat and not arguments.text_tokens and (images or arguments.prompt is not None):
        return dict(common.chat_inputs(model, processor, images, arguments.prompt or PROMPT, batch))
    if arguments.prompt is not None:
        raise ValueError(f"--prompt needs a chat template, and {arguments.model} has none; use --text-tokens")
    return made_up.inputs(model, batch, len(images), arguments.text_tokens or (32 if images else 512))


def training_inputs(model: "PreTrainedModel", inputs: dict[str, Any], answer_tokens: int) -> dict[str, Any]:
    """The inputs with a made-up answer, which is all that is labelled. A model that generates nothing gets none."""
    if not model.can_generate():
        return inputs
    prompt = inputs["input_ids"]
    answer = made_up.words(model.config, len(prompt), answer_tokens).to(prompt.device)
    if model.config.is_encoder_decoder:
        return inputs | {"labels": answer}
    longer = {
        name: torch.nn.functional.pad(value, (0, answer_tokens), value=int(name == "attention_mask"))
        for name, value in inputs.items()
        if isinstance(value, Tensor) and value.shape == prompt.shape
    }
    labels = torch.cat((torch.full_like(prompt, -100), answer), 1)
    return inputs | longer | {"input_ids": torch.cat((prompt, answer), 1), "labels": labels, "use_cache": False}
