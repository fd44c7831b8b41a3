"""Tiny transformers of many kinds, with sizes that fill no register."""

import torch
import transformers

_SIZES = {
    "vocab_size": 101,
    "hidden_size": 54,
    "num_attention_heads": 3,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ENCODER = {"intermediate_size": 77}
_DECODER = _ENCODER | {"num_key_value_heads": 1, "head_dim": 18}
ENCODERS = {
    "bert": _ENCODER,
    "distilbert": {"hidden_dim": 77},
    "roberta": _ENCODER,
    "mpnet": _ENCODER,
    "electra": _ENCODER | {"embedding_size": 21},
    "albert": _ENCODER | {"embedding_size": 21},
    "modernbert": _ENCODER | {"cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 9},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma": _DECODER,
    "gemma2": _DECODER,
    "phi3": _DECODER,
    "olmo": _DECODER,
    "gpt2": {"n_inner": 77},
    "t5": {
        "num_decoder_layers": 2,
        "d_kv": 11,
        "d_ff": 77,
        "feed_forward_proj": "gated-gelu",
        "decoder_start_token_id": 0,
    },
}


def tiny(kind, dtype, attention="eager", **sizes):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | (ENCODERS | DECODERS)[kind] | sizes)
    torch.manual_seed(0)
    model = _loader(kind).from_config(config, attn_implementation=attention, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and gains start as 0 and 1.
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def pretrained(name, dtype, attention="eager"):
    loader = _loader(transformers.AutoConfig.from_pretrained(name).model_type)
    return loader.from_pretrained(name, attn_implementation=attention, dtype=dtype).eval()


def _loader(kind):
    if kind == "t5":
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModel if kind in ENCODERS else transformers.AutoModelForCausalLM


def tokens(model, batch, length):
    """The second sequence is padded."""
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(3, model.config.vocab_size, (batch, length), generator=generator)
    mask = torch.ones_like(ids)
    mask[1:2, slice(length // 3) if model.can_generate() else slice(1 + length // 2, None)] = 0
    return {"input_ids": ids, "attention_mask": mask}


def results(model, batch, length, steps=3):
    """An encoder's outputs; or the logits of the whole prompt, and of each step with a cache."""
    inputs = tokens(model, batch, length)
    if not model.can_generate():
        return list(model(**inputs).values())
    options = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}
    generated = model.generate(
        **inputs, **options, output_logits=True, return_dict_in_generate=True, pad_token_id=0
    )
    prompt = [] if model.config.is_encoder_decoder else [model(**inputs).logits]
    return [*prompt, *generated.logits]
