"""Small random Hugging Face checkpoints of every family, written by transformers itself, with a tiny tokenizer."""

import copy
import importlib.util
import json
import os

import pytest
import torch

needs_hf = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason='pip install ".[hf]"')

PRETRAINED = os.environ.get("MC2_TEST_MODEL")
pretrained = pytest.mark.skipif(not PRETRAINED, reason="set MC2_TEST_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct")

WORDS = 101  # no tensor-parallel size divides it
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"head_dim": 8},
    "qwen2": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def write(folder, family, dtype=torch.float32, seed=0, save=None, **options):
    """``options`` go to the config, and ``save`` to save_pretrained. Norms and biases are random too."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SMALL | FAMILIES[family] | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.2, generator=generator)
    model.to(dtype).save_pretrained(folder, **save or {})
    _tokenizer().save_pretrained(folder)
    return folder


def _tokenizer():
    """One token for each printable ASCII character and the newline: 99 in all, fewer than the model's rows."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", "\n", *map(chr, range(32, 127))]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def edit(file, **changes):
    """Change a JSON file's keys. ``...`` removes one."""
    changed = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in changed.items() if value is not ...}))


def theirs(folder, adapter=None):
    """transformers' model in fp32, under peft if there is an adapter."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder).float()
    is_old = model.config.model_type in ("qwen2", "qwen3") and not hasattr(model.model, "has_sliding_layers")
    if is_old and model.config.sliding_window in range(SMALL["max_position_embeddings"]):
        _windows_as_in_flash_attention(model)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    return model.eval()


def _windows_as_in_flash_attention(model):
    """Before 4.53, Qwen's other attentions put the window into every layer, even with use_sliding_window off."""

    def mask(attention, args, kwargs):
        config, positions = model.config, torch.arange(kwargs["hidden_states"].shape[1])
        slides = config.use_sliding_window and attention.layer_idx >= config.max_window_layers
        age = positions[:, None] - positions
        seen = (age >= 0) & (age < (config.sliding_window if slides else len(positions)))
        return args, kwargs | {"attention_mask": seen.float().log()[None, None]}

    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(mask, with_kwargs=True)


def tokens(seed=0, length=16):
    return torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def their_logits(folder, adapter=None):
    """As lists, which reach a rank without shared memory."""
    return theirs(folder, adapter)(tokens()).logits.tolist()


@torch.no_grad()
def our_logits(model, rows=None):
    """The whole vocabulary's, with its padding, through every pipeline stage, on every rank."""
    from megatron.core import parallel_state, tensor_parallel

    rows, chunks = tokens() if rows is None else rows, model if isinstance(model, list) else [model]
    group, rank = parallel_state.get_pipeline_model_parallel_group(), parallel_state.get_pipeline_model_parallel_rank()
    rows, hidden = rows.to(next(chunks[0].parameters()).device), [None]
    for chunk in chunks:
        for stage in range(group.size()):
            if stage == rank:
                chunk.set_input_tensor(hidden[0])
                hidden = [chunk(rows, None, None).clone()]
                if chunk.post_process:  # Megatron 0.12 has no runtime_gather_output with sequence parallelism
                    hidden = [tensor_parallel.gather_from_tensor_model_parallel_region(hidden[0])]
            if group.size() > 1:
                torch.distributed.broadcast_object_list(hidden, group=group, group_src=stage)
    return hidden[0].cpu()


def assert_logits(model, expected, rows=None, note=""):
    expected = torch.as_tensor(expected)
    found = our_logits(model, rows)
    torch.testing.assert_close(
        found[..., : expected.shape[-1]], expected, atol=1e-4, rtol=0, msg=lambda x: f"{note}: {x}"
    )
    assert not found.softmax(-1)[..., expected.shape[-1] :].any()


def peft_adapter(base, folder, **options):
    """A random adapter as peft itself saves it, with whatever else it trains changed too."""
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) / 10)
    model.save_pretrained(folder)
    return folder
