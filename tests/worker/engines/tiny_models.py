"""Tiny models of several families, with random weights. Only their tokenizers are real."""

import json
from pathlib import Path

from tests.support import MODEL

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WIDTH, LAYERS, WINDOW = 64, 2, 32
SIZES = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": LAYERS, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}

# As in DeepSeek V3.1, the prompt ends inside the reasoning or after it.
_THINKING_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ '<think>' if thinking else '</think>' }}"""

# vLLM's server writes gpt-oss's prompts with the Harmony library. This gives the same text for the tests' chats.
HARMONY_DATE = "2025-01-01"
_HARMONY_TEMPLATE = (
    """\
<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.
Knowledge cutoff: 2024-06
Current date: """
    + HARMONY_DATE
    + """

Reasoning: medium

# Valid channels: analysis, commentary, final. Channel must be included for every message.
{%- if tools %}

Calls to these tools must go to the commentary channel: 'functions'.<|end|><|start|>developer<|message|># Tools

## functions

namespace functions {

{% for tool in tools %}
// {{ tool.function.description }}
type {{ tool.function.name }} = () => any;

{% endfor %}
} // namespace functions
{%- endif %}<|end|>
{%- for message in messages %}<|start|>{{ message.role }}<|message|>{{ message.content }}<|end|>{% endfor -%}
<|start|>assistant"""
)

# Where gpt-oss's tokenizer splits English text that has no capitals inside its words and no apostrophes.
_WORDS = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\n/]*|\s*\n+|\s+"


def llama(folder):
    """A dense model. Its tokenizer adds a BOS token, and knows `<think>`."""
    from tokenizers.processors import TemplateProcessing
    from transformers import LlamaConfig

    tokenizer = _text_tokenizer()
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    return _causal_model(folder, tokenizer, LlamaConfig)


def thinking(folder):
    """Qwen3, with a chat template that has DeepSeek's switch for thinking."""
    from transformers import Qwen3Config

    tokenizer = _text_tokenizer()
    tokenizer.chat_template = _THINKING_TEMPLATE
    return _causal_model(folder, tokenizer, Qwen3Config)


def mixture_of_experts(folder):
    """Qwen3 with four experts, of which a token uses two."""
    from transformers import Qwen3MoeConfig

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
    return _causal_model(folder, _text_tokenizer(), Qwen3MoeConfig, **experts)


def sliding_window(folder):
    """Gemma 3, with one layer that sees the last `WINDOW` tokens and one that sees all."""
    from transformers import Gemma3TextConfig

    layers = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    return _causal_model(folder, _text_tokenizer(), Gemma3TextConfig, **layers)


def mamba_hybrid(folder):
    """Granite 4, with one layer of Mamba and one of attention."""
    from transformers import GraniteMoeHybridConfig

    mamba = {"mamba_n_heads": 2, "mamba_d_head": WIDTH, "mamba_d_state": 16, "mamba_chunk_size": 64}
    rest = {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": WIDTH}
    return _causal_model(folder, _text_tokenizer(), GraniteMoeHybridConfig, **mamba, **rest)


def gpt_oss(folder):
    """gpt-oss, with its vocabulary, its stop tokens and its chat format."""
    from transformers import GptOssConfig

    tokenizer = _harmony_tokenizer()
    stops = tokenizer.convert_tokens_to_ids(["<|return|>", "<|endoftext|>", "<|call|>"])
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": WINDOW}
    _causal_model(folder, tokenizer, GptOssConfig, **experts)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return str(folder)


def vision(folder):
    """SmolVLM's architecture and processor, for images of 64 pixels a side that take four tokens."""
    from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

    processor = AutoProcessor.from_pretrained(VISION_MODEL, image_seq_len=4)
    images = processor.image_processor
    images.size, images.max_image_size = {"longest_edge": 64}, {"longest_edge": 64}
    images.do_image_splitting = False
    processor.save_pretrained(folder)
    tokenizer = processor.tokenizer
    tower = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Idefics3Config(
        text_config=SIZES | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=tower | {"image_size": 64, "patch_size": 16},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
        scale_factor=2,
    )
    return _save(folder, Idefics3ForConditionalGeneration(config))


def adapter(folder, shapes):
    """A random LoRA adapter. `shapes` has the width of each layer's input and output, by the layer's name."""
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(0)
    weights = {}
    for layer, (inputs, outputs) in shapes.items():
        halves = ("lora_embedding_A", "lora_embedding_B") if "embed" in layer else ("lora_A.weight", "lora_B.weight")
        for half, shape in zip(halves, ((8, inputs), (outputs, 8)), strict=True):
            weights[f"base_model.model.{layer}.{half}"] = 0.3 * torch.randn(shape, generator=generator)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    targets = [layer.rpartition(".")[2] for layer in shapes]
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def _text_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def _harmony_tokenizer():
    """Made from the vocabulary inside the Harmony library, by which vLLM's parser reads the token ids."""
    from openai_harmony import load_harmony_encoding
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    encoding, letters = load_harmony_encoding("HarmonyGptOss"), bytes_to_unicode()
    [first_special] = encoding.encode("<|startoftext|>", allowed_special="all")
    words = ["".join(letters[byte] for byte in encoding._inner.decode_bytes([id])) for id in range(first_special)]
    ids = {word: id for id, word in enumerate(words)}
    halves = ((word[:cut], word[cut:]) for word in words for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([encoding.decode([id]) for id in range(first_special, first_special + 16)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|return|>", chat_template=_HARMONY_TEMPLATE)


def _causal_model(folder, tokenizer, config_class, **more):
    from transformers import AutoModelForCausalLM

    tokenizer.save_pretrained(folder)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = config_class(vocab_size=len(tokenizer), tie_word_embeddings=False, **ids, **SIZES, **more)
    return _save(folder, AutoModelForCausalLM.from_config(config))


def _save(folder, model):
    """The weights get a trained model's scale, or else the answers would hardly depend on the prompt."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=1.0 if "embed_tokens" in name else WIDTH**-0.5)
    model.save_pretrained(folder)
    return str(folder)
