"""Small changes to a real model, made on the spot."""

import json
import shutil

from huggingface_hub import snapshot_download

from tests.support import MODEL


def copy_of_model(folder):
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]), folder, dirs_exist_ok=True)
    return folder


def perturbed_model(folder):
    import torch
    from safetensors.torch import load_file, save_file

    file = copy_of_model(folder) / "model.safetensors"
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: (w + 0.3 * w.float().std() * torch.randn(w.shape, generator=generator)).to(w.dtype)
        for name, w in load_file(file).items()
    }
    file.unlink()
    save_file(weights, file)
    return str(folder)


def random_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": 0.2
        * torch.randn(shape, generator=generator)
        for layer in range(30)
        for half, shape in (("A", (8, 576)), ("B", (576, 8)))
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)
