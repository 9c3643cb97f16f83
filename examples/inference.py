"""Patch a model and ask about a photo: python examples/inference.py PHOTO [MODEL]"""

import sys

from transformers import AutoModelForImageTextToText, AutoProcessor

import mmkernels

photo, name = [*sys.argv[1:], "HuggingFaceTB/SmolVLM-256M-Instruct"][:2]
model, processor = AutoModelForImageTextToText.from_pretrained(name), AutoProcessor.from_pretrained(name)
print(mmkernels.patch(model, processor))

content = [{"type": "image", "image": mmkernels.load_image(photo)}, {"type": "text", "text": "What is this?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
ids = model.generate(**inputs, max_new_tokens=20)
print("Answer:", processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
