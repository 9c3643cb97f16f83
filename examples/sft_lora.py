"""Fine-tune with TRL's SFTTrainer and LoRA, with every method on: python examples/sft_lora.py DATA OUTPUT [MODEL]

DATA is a folder that `Dataset.save_to_disk` wrote, with the columns "messages" and "images".
"""

import sys

import torch
from datasets import load_from_disk
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import mmkernels

data, output, name = [*sys.argv[1:], "HuggingFaceTB/SmolVLM-256M-Instruct"][:3]
model, processor = mmkernels.from_pretrained(name, dtype=torch.float32)
processor.image_processor.do_image_splitting = False  # one view keeps a step short on a CPU
report = mmkernels.patch(model, processor, merge_window=2, visual_experts=True, prompt_cls=True, frame_positions=True)

has_gpu = torch.cuda.is_available()
config = SFTConfig(
    output,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    logging_steps=1,
    max_length=None,  # a cut could fall within an image's tokens
    bf16=has_gpu,
    use_cpu=not has_gpu,
    report_to="none",
)
trainer = SFTTrainer(
    model,
    config,
    train_dataset=load_from_disk(data),
    processing_class=processor,
    peft_config=LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=report.new_modules),
)
trainer.train()
trainer.save_model(output)
print(f"Saved the adapter. Try: mmkernels ask {output} --image PHOTO --prompt QUESTION")
