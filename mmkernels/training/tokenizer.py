"""A tokenizer for models with random weights, which needs no download."""

from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def byte_tokenizer(special: Sequence[str] = (), **named: str) -> PreTrainedTokenizerFast:
    """One token a byte, so any language works. `named` tokens become attributes, such as `image_token`."""
    tokens = dict.fromkeys(
        ["<pad>", "<s>", "</s>", *special, *named.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    )
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )
