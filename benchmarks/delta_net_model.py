"""A chat model with Gated DeltaNet layers and random weights, for timing alone."""

from __future__ import annotations

import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.downloads import cache_folder, making
from benchmarks.gguf_files import MODELS

# Qwen3.5's kind of layers, three with DeltaNet to each with attention.
_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
# As in Qwen's templates, the prompt opens the reply in a way that the history leaves out. So the
# next turn cannot go on from the end of the reply.
_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>

</think>

{% endif %}"""


def delta_net_model() -> Path:
    """The cached folder of the model, which has SmolLM2's tokenizer."""
    folder = cache_folder() / "delta-net"
    if not folder.exists():
        import torch
        import transformers

        torch.manual_seed(0)
        model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**_CONFIG))
        source = snapshot_download(str(MODELS["smollm2-135m"]), allow_patterns=["tokenizer.json"])
        with making(folder) as made:
            model.to(torch.bfloat16).save_pretrained(made)
            shutil.copy(Path(source, "tokenizer.json"), made)
            (made / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
            (made / "chat_template.jinja").write_text(_TEMPLATE)
    return folder
