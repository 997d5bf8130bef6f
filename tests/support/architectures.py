"""A tiny random model of any architecture that transformers has."""

import copy

import torch
import transformers

WINDOW = 24
_MOST_PARAMETERS = 60_000_000
_SIZES = {
    320: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    64: """hidden_size d_model n_embd embed_dim emb_dim attention_hidden_size embedding_size
        word_embed_proj_dim lru_width""",
    32: """intermediate_size ffn_dim n_inner d_inner dff moe_intermediate_size expert_ffn_hidden_size
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp decoder_ffn_dim
        encoder_ffn_dim ffn_hidden_size moe_shared_expert_intermediate_size dense_intermediate_size
        q_lora_rank kv_lora_rank o_lora_rank prefix_dense_intermediate_size""",
    16: """head_dim v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state
        state_size ssm_state_size mamba_chunk_size chunk_size hidden_size_per_layer_input kv_channels
        index_head_dim mamba_head_dim swa_head_dim mamba_d_head d_head""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads laurel_rank",
    4: """num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads num_experts
        num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads
        index_n_heads swa_num_attention_heads zero_expert_num""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads top_k_experts
        swa_num_key_value_heads depth num_experts_per_token""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    None: "pad_token_id bos_token_id eos_token_id",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
# Where the sizes above contradict each other, one of these mends them.
_VARIANTS = (
    {},
    {"num_key_value_heads": 4},
    {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16},
    {"num_heads": 8, "mamba_d_ssm": 128},
    {"num_heads": 4, "attention_types": [[["global", "local"], 3]]},
    {"pad_token_id": 0, "bos_token_id": 1, "num_key_value_heads": 4},
    {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": 4},
    {"num_experts_per_tok": 1, "default_language": "en_XX", "pad_token_id": 0},
    {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16, "num_key_value_heads": 4},
)
# By default these have layers of only one kind.
_MIXED = {
    "bamba": {"attn_layer_indices": [2, 5]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention"] * 2},
}


def tiny(kind, **more):
    """Raises the last error if no variant generates."""
    for variant in _VARIANTS:
        try:
            return _build(kind, variant | _MIXED.get(kind, {}) | more)
        except Exception as error:
            failure = error
    raise failure


def saved(folder, kind, **more):
    tiny(kind, **more).save_pretrained(folder)
    return folder


def _build(kind, changes):
    config = _shrunk(transformers.AutoConfig.for_model(kind), changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():  # so that every layer, and so every part of a prefix, matters to the logits
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=min(weight.shape[-1], 64) ** -0.5)
    model.generation_config = transformers.GenerationConfig()
    ids = torch.tensor([[5, 6, 7], [0, 8, 9]])
    model(ids)
    model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=2)
    return model


def _shrunk(config, changes):
    fields = config.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    changes = changes | {"is_decoder": True}
    depth = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), 0)
    kept = _layers_to_keep(fields, depth)
    for name, value in list(fields.items()):
        if name in config.sub_configs and value:
            fields[name] = _shrunk(getattr(config, name), changes).to_dict()
        elif name in changes:
            fields[name] = changes[name]
        elif name in _DEPTHS and depth:
            fields[name] = len(kept)
        elif isinstance(value, list) and len(value) == depth > 4:
            fields[name] = [sizes.get(name, value[at]) for at in kept]
        elif name in sizes and (value or name.endswith("_id")):
            fields[name] = sizes[name]
        elif name == "num_kv_shared_layers" and value:
            fields[name] = 2
        elif name == "per_layer_config":
            fields[name] = {
                new: {"head_dim": 32} for new, at in enumerate(kept) if at in map(int, value or ())
            }
    return type(config).from_dict(fields)


def _layers_to_keep(fields, depth):
    """Six, with each kind of layer twice if there are two kinds."""
    kinds = fields.get("layer_types") or fields.get("layers_block_type") or []
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)] if len(kinds) == depth else []
    return (firsts * 6)[:6] if len(firsts) > 1 else list(range(min(depth, 6)))
