"""A small Qwen3 with random weights of a trained model's scale, and an adapter for it. It needs no download."""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

VOCABULARY, WIDTH, LAYERS = 1024, 512, 4


def random_model(folder, heads, kv_heads, head_size, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS, "head_dim": head_size}
    config = Qwen3Config(
        vocab_size=VOCABULARY, num_attention_heads=heads, num_key_value_heads=kv_heads, **sizes, **more
    )
    model = Qwen3ForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=1.0 if "embed" in name else weight.shape[1] ** -0.5)
        elif "q_norm" in name:
            # Scores with this spread make each token attend to a few others, so that it matters which blocks it reads.
            torch.nn.init.constant_(weight, 3.0)
    model.to(torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w1").save_pretrained(folder)
    return str(folder)


def random_adapter(folder):
    weights = {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{half}.weight": 0.05 * torch.randn(shape)
        for layer in range(LAYERS)
        for half, shape in (("A", (8, 2 * WIDTH)), ("B", (WIDTH, 8)))
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = '{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    return str(folder)
