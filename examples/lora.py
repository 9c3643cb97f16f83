"""Fit LoRA, the experts and the prompt adapter to one photo: python examples/lora.py PHOTO OUTPUT [MODEL]"""

import sys

import torch
from peft import LoraConfig, get_peft_model

import mmkernels

photo, output, name = [*sys.argv[1:], "HuggingFaceTB/SmolVLM-256M-Instruct"][:3]
model, processor = mmkernels.from_pretrained(name, dtype=torch.float32)
report = mmkernels.patch(model, processor, merge_window=2, visual_experts=True, prompt_cls=True, labelled_loss=True)
model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=report.new_modules))

chat = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Whose photo is this?"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "It is mine."}]},
]
small = {"do_image_splitting": False}  # one view keeps a step short on a CPU
inputs = processor(
    text=processor.apply_chat_template(chat), images=[mmkernels.load_image(photo)], return_tensors="pt", **small
)
labels = inputs["input_ids"].masked_fill(inputs["prompt_mask"], -100)

optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4)
for step in range(5):
    loss = model.train()(**inputs, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

model.merge_and_unload().save_pretrained(output)
processor.save_pretrained(output)
print(f"Saved. Try: mmkernels ask {output} --image {photo} --prompt 'Whose photo is this?'")
