"""Random LoRA adapters, and what peft makes of them."""

import peft
import torch
import transformers


def _base(model_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)


def tiny_adapter(model_folder, folder, seed=0, **config):
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | config
    peft.get_peft_model(_base(model_folder), peft.LoraConfig(**config)).save_pretrained(folder)
    return folder


def adapted(model_folder, folder):
    return peft.PeftModel.from_pretrained(_base(model_folder), folder).eval()
