"""Where attention stays with the stock code on a CPU, and why. docs/models.md says the same."""

_OWN = "it computes attention itself, not through `AttentionInterface`"
_NO_SDPA = "transformers gives it only eager attention"
_BIAS = "it adds a position bias to the scores"

# The text path of an image-text type.
STOCK_TEXT = {
    "its heads have 256 channels or more, and our kernel takes up to 128": "diffusion_gemma gemma3 gemma3n gemma4 "
    "gemma4_unified glm5_next minicpm_ocr minicpmv4_6 minicpmv4_7 paligemma pi0 pi05 qwen3_5 qwen3_5_moe qwen4 "
    "qwen4_exp qwen4_moe shieldgemma2 t5gemma2",
    "its latent attention has keys and values of different widths": "dots3_note kimi_k25",
    _BIAS: "inkling_mm_model pix2struct udop",
    _OWN: "blip git",
    _NO_SDPA: "hy_v4_vl inkling2 inkling2_loop",
}
# The tower of an image-text type, or a type that is a tower.
STOCK_TOWER = {
    _OWN: "blip data2vec-vision got_ocr2 mgp-str mobilevit pp_chart2table pp_formulanet sam_hq_vision_model "
    "sam_vision_model seggpt timesformer vitdet",
    _NO_SDPA: "git kosmos-2.5",
    "it is a timm model": "fast_vlm gemma3n perception_lm",
    "it has no attention": "inkling_mm_model",
}
# Image-text types of which only the text path is run.
NO_TOWER = {
    "it turns images into discrete tokens": "apertus1p5 chameleon emu3",
    "it hands projected patches straight to the language model": "fuyu gemma4_unified udop",
    "it takes no images": "evolla mistral4",
}


def types_in(table):
    return {kind for kinds in table.values() for kind in kinds.split()}
