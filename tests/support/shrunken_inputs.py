"""Inputs for any transformers model: the usual forms are tried until the stock model accepts one."""

import inspect
from contextlib import suppress
from dataclasses import dataclass

import torch
import transformers as hf

from mmkernels.hf.core.parts import find_tower

TOKENS = 40


@dataclass
class Call:
    module: torch.nn.Module
    args: tuple
    kwargs: dict

    def __call__(self):
        torch.manual_seed(0)  # some models drop patches at random
        return self.module(*self.args, **self.kwargs)


def _parameters(function):
    return inspect.signature(function).parameters


def _pair(size):
    return tuple(size[-2:]) if isinstance(size, (list, tuple)) else (size, size)


def _pictures(config, names):
    """Pixels and what describes them, for a tower of this config whose forward has parameters of these names."""
    patch = _pair(getattr(config, "patch_size", None) or 16)
    size, colours = _pair(getattr(config, "image_size", None) or 8 * patch[0]), getattr(config, "num_channels", 3)
    values = colours * patch[0] * patch[1]
    if "grid_thw" in names:
        frames = getattr(config, "temporal_patch_size", None) or getattr(config, "patch_temporal", 1)
        grid, extra = torch.tensor([[1, 12, 6], [1, 6, 6]]), {"merge_sizes": torch.tensor([2, 2])}
        for shape in ((108, values * frames), (108, values), (108, colours, *patch), (1, 108, colours, *patch)):
            yield torch.randn(shape), {"grid_thw": grid} | (extra if "merge_sizes" in names else {})
    if "image_grid_thw" in names:
        yield (
            torch.randn(27, 1, 2 * patch[0], 2 * patch[1], colours),
            {"image_grid_thw": torch.tensor([[1, 6, 3], [1, 3, 3]])},
        )
    if "spatial_shapes" in names:
        mask_name = next(name for name in names if "mask" in name)
        mask = torch.arange(36) < torch.tensor([[36], [24]])
        yield torch.randn(2, 36, values), {"spatial_shapes": torch.tensor([[6, 6], [4, 6]]), mask_name: mask}
    if "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
        yield torch.rand(1, 36, values), {"pixel_position_ids": places}
    if "target_sizes" in names:
        yield torch.randn(1, colours, patch[0], 96 * patch[1]), {"target_sizes": torch.tensor([[8, 8], [4, 8]])}
    if "aspect_ratio_ids" in names:
        tiles = {"aspect_ratio_ids": torch.tensor([[2]]), "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]])}
        yield torch.randn(1, 1, 4, colours, *size), tiles
    if "flattened_patches" in names:
        places = torch.cartesian_prod(torch.arange(1.0, 7), torch.arange(1.0, 7)).expand(2, -1, -1)
        yield torch.cat([places, torch.randn(2, 36, config.patch_embed_hidden_size)], dim=2), {}
    if "prompt_masks" in names:
        example = {
            name: torch.randn(1, colours, size[0] // 2, size[1]) for name in ("prompt_pixel_values", "prompt_masks")
        }
        yield torch.randn(1, colours, size[0] // 2, size[1]), example
    if "image_sizes" in names:
        yield torch.randn(2, colours, *size), {"image_sizes": torch.tensor([size, size])}
    yield torch.randn(2, colours, *size), {}
    yield torch.randn(1, getattr(config, "num_frames", 2), colours, *size), {}
    yield torch.randn(4, 2, *patch, colours), {}
    yield torch.randn(2, (size[0] // patch[0]) * (size[1] // patch[1]), values), {}


def _first_that_runs(calls):
    for call in calls:
        try:
            with torch.no_grad():
                call()
        except Exception:
            continue
        return call
    return None


def tower_calls(tower):
    """A call that the stock tower accepts, if there is one, under the name "tower"."""
    pictures = _pictures(tower.config, _parameters(tower.forward))
    call = _first_that_runs(Call(tower, (pixels,), more) for pixels, more in pictures)
    return {} if call is None else {"tower": call}


def _words(rows, length):
    """Ids that no model takes for a placeholder."""
    return torch.randint(30, 90, (rows, length))


def _text(ids):
    """The last row is padded."""
    mask = torch.ones_like(ids)
    mask[-1, -7:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _text_calls(model):
    text = _text(_words(2, TOKENS))
    if model.config.is_encoder_decoder:
        text["decoder_input_ids"] = text["input_ids"]
    if "bbox" in _parameters(model.forward):
        text["bbox"] = torch.rand(2, TOKENS, 4)
    yield Call(model, (), text)
    yield Call(model.get_decoder(), (), text)
    yield from (Call(part, (), text) for part in model.modules() if isinstance(part, hf.PreTrainedModel))
    if "image_encoder_embeddings" in _parameters(model.forward):
        features = torch.randn(2, 1, 9, model.config.vision_config.embed_dim)
        yield Call(
            model, (), text | {"image_encoder_embeddings": features, "image_attention_mask": torch.ones(2, TOKENS, 1)}
        )


def _prompt_for(model, picture):
    """A row for each image, with as many placeholders as the model makes features of it."""
    owner = model if hasattr(model, "get_image_features") else model.base_model
    with torch.no_grad():
        features = owner.get_image_features(**picture).pooler_output
    images = [features] if torch.is_tensor(features) and features.dim() == 2 else features
    counts = [image.numel() // image.shape[-1] for image in images]
    ids = _words(len(counts), max(counts) + TOKENS)
    for row, count in zip(ids, counts, strict=True):
        row[3 : 3 + count] = model.config.image_token_id
    kinds = {"mm_token_type_ids", "token_type_ids"} & _parameters(model.forward).keys()
    return _text(ids) | dict.fromkeys(kinds, (ids == model.config.image_token_id).long())


def _image_calls(model, tower):
    """The tower's inputs under the names and in the shapes that whole models take them."""
    pixels, names = tower.args[0], _parameters(model.forward)
    renamed = {"grid_thw": "image_grid_thw", "pixel_position_ids": "image_position_ids"}
    renamed |= {"attention_mask": "pixel_attention_mask", "merge_sizes": "image_merge_sizes"}
    more = {renamed.get(name, name): value for name, value in tower.kwargs.items()}
    pixels_name = next((name for name in ("flattened_patches", "pixel_values_images") if name in names), "pixel_values")
    sizes = {"image_sizes": torch.tensor([pixels.shape[-2:]] * len(pixels))}
    tiles = pixels[:, None].expand(-1, 5, *pixels.shape[1:])  # a thumbnail and two by two tiles
    for shaped, described in ((pixels, more), (pixels[:, None], more), (tiles, sizes)):
        picture = {pixels_name: shaped} | described
        with suppress(Exception):
            yield Call(model, (), picture | _prompt_for(model, picture))
        ids = _words(len(pixels), TOKENS)  # for models that have no placeholders
        yield Call(model, (), picture | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else _text(ids)))


def _tower_of(model):
    """Not all models name their tower as transformers asks them to."""
    if model.config.is_encoder_decoder and model.main_input_name != "input_ids":
        return model.get_encoder()
    by_class = (part for part in model.modules() if type(part).__name__.endswith("VisionModel"))
    parts = [part for part in (find_tower(model), *by_class) if hasattr(part, "config")]
    return next((part for part in parts if "input_ids" not in _parameters(part.forward)), None)


def _reaches(call, module):
    """A model may ignore the pixels that it is given."""
    seen = []
    with module.register_forward_hook(lambda *_: seen.append(module)), torch.no_grad():
        call()
    return bool(seen)


def image_text_calls(model):
    """The calls that the stock model accepts: "text" alone, the "tower" alone, and "both" in the whole model."""
    found, tower = {"text": _first_that_runs(_text_calls(model))}, _tower_of(model)
    if tower is not None:
        found |= tower_calls(tower)
    if "tower" in found:
        both = _first_that_runs(_image_calls(model, found["tower"]))
        found["both"] = both if both and _reaches(both, tower) else None
    return {name: call for name, call in found.items() if call is not None}
