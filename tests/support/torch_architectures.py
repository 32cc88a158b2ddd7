"""Small configurations of published architectures. Each entry returns a model, a loss function and a batch."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

VOCABULARY, ROWS, LENGTH = 61, 3, 10
# Configurations name their sizes in many ways. Each takes those of these that it has.
SIZES = {
    **dict.fromkeys(["hidden_size", "dim", "d_model", "n_embd", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 40),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "n_layer", "num_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "n_heads", "n_head", "num_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
    "image_size": 16,
    "patch_size": 4,
}


def _configuration(kind, **options):
    """Dropout is off, since the draws would differ from PyTorch's."""
    transformers = pytest.importorskip("transformers")
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: x for name, x in SIZES.items() if name in defaults and not isinstance(defaults[name], list)}
    rates = {name: 0.0 for name, x in defaults.items() if "drop" in name and isinstance(x, float)}
    return transformers.AutoConfig.for_model(kind, **sizes | rates | options)


def _own_loss(model, batch):
    return model(**batch).loss


def _text():
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3], [LENGTH - 6]])).long()
    return {"input_ids": torch.randint(3, VOCABULARY, (ROWS, LENGTH)).masked_fill(mask == 0, 1), "attention_mask": mask}


def _batch(task):
    text = _text()
    tokens, classes = text["input_ids"].masked_fill(text["attention_mask"] == 0, -100), torch.tensor([0, 1, 1])
    return {
        "SequenceClassification": text | {"labels": classes},
        "TokenClassification": text | {"labels": tokens.clamp(max=20).where(tokens < 0, tokens % 2)},
        "QuestionAnswering": text | {"start_positions": classes, "end_positions": classes + 2},
        "Seq2SeqLM": text | {"labels": tokens[:, :7].contiguous()},
        "ImageClassification": {"pixel_values": torch.randn(ROWS, 3, 16, 16), "labels": classes},
        "SpeechSeq2Seq": {"input_features": torch.randn(ROWS, 8, 24), "labels": tokens},
        "AudioClassification": {"input_values": torch.randn(ROWS, 200), "labels": classes},
    }.get(task, text | {"labels": tokens})


def hub(kind, task, batch=None, **options):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, f"AutoModel{task and 'For'}{task}").from_config(_configuration(kind, **options))
    return model.train(), _own_loss, batch() if batch else _batch(task)


def lora(kind, task, **options):
    peft = pytest.importorskip("peft")
    model, loss_fn, batch = hub(kind, task)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config), loss_fn, batch


def checkpointed(kind, task):
    model, loss_fn, batch = hub(kind, task)
    model.gradient_checkpointing_enable()
    return model, loss_fn, batch


def _classifier_loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def _images(model, size):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    return model.train(), _classifier_loss, {"x": torch.randn(4, 3, size, size), "y": torch.tensor([0, 1, 2, 1])}


def from_timm(name, size=64, **options):
    import timm

    return _images(timm.create_model(name, num_classes=3, **options), size)


def from_torchvision(make, size=64):
    import torchvision

    return _images(make(torchvision.models), size)


_WAVES = {
    "conv_dim": (16, 16),
    "conv_kernel": (8, 3),
    "conv_stride": (4, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "apply_spec_augment": False,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}

TRANSFORMERS = {
    # Encoders
    "distilbert": partial(hub, "distilbert", "SequenceClassification"),
    "bert": partial(hub, "bert", "MaskedLM"),
    "roberta": partial(hub, "roberta", "TokenClassification"),
    "albert": partial(hub, "albert", "QuestionAnswering"),
    "electra": partial(hub, "electra", "SequenceClassification"),
    "deberta-v2": partial(hub, "deberta-v2", "MaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "mpnet": partial(hub, "mpnet", "MaskedLM"),
    "modernbert": partial(hub, "modernbert", "MaskedLM", local_attention=4),
    # Decoders
    "gpt2": partial(hub, "gpt2", "CausalLM"),
    "llama": partial(hub, "llama", "CausalLM", tie_word_embeddings=True),
    "mistral": partial(hub, "mistral", "CausalLM", sliding_window=4),
    "qwen3": partial(hub, "qwen3", "SequenceClassification"),
    "gemma2": partial(hub, "gemma2", "CausalLM", sliding_window=4),
    "phi3": partial(hub, "phi3", "CausalLM"),
    "gpt_neox": partial(hub, "gpt_neox", "CausalLM"),
    "opt": partial(hub, "opt", "CausalLM"),
    "bloom": partial(hub, "bloom", "CausalLM"),
    "falcon": partial(hub, "falcon", "CausalLM"),
    "mixtral": partial(hub, "mixtral", "CausalLM", num_local_experts=4),
    "mamba": partial(hub, "mamba", "CausalLM", state_size=4, intermediate_size=64),
    # Encoder-decoders
    "t5": partial(hub, "t5", "Seq2SeqLM", num_decoder_layers=2, decoder_start_token_id=2),
    "bart": partial(hub, "bart", "Seq2SeqLM"),
    "marian": partial(hub, "marian", "Seq2SeqLM", decoder_vocab_size=VOCABULARY),
    "m2m_100": partial(hub, "m2m_100", "Seq2SeqLM"),
    # Vision
    "vit": partial(hub, "vit", "ImageClassification"),
    "dinov2": partial(hub, "dinov2", "ImageClassification", image_size=24),
    "beit": partial(hub, "beit", "ImageClassification", use_relative_position_bias=True),
    "swin": partial(
        hub,
        "swin",
        "ImageClassification",
        patch_size=2,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        num_layers=2,
        hidden_size=16,
        window_size=4,
    ),
    "convnext": partial(
        hub,
        "convnext",
        "ImageClassification",
        num_stages=2,
        hidden_sizes=[8, 16],
        depths=[1, 1],
        out_features=None,
        out_indices=None,
    ),
    "clip": partial(
        hub,
        "clip",
        "",
        lambda: _text() | {"pixel_values": torch.randn(ROWS, 3, 16, 16), "return_loss": True},
        text_config=_TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2},
        vision_config=_TOWER | {"image_size": 16, "patch_size": 4},
    ),
    # Speech
    "whisper": partial(hub, "whisper", "SpeechSeq2Seq", num_mel_bins=8, max_source_positions=12),
    "wav2vec2": partial(hub, "wav2vec2", "AudioClassification", **_WAVES),
    "wavlm": partial(hub, "wavlm", "AudioClassification", **_WAVES),
    # Adapters, and recomputation
    "llama with LoRA": partial(lora, "llama", "CausalLM"),
    "bert with DoRA": partial(lora, "bert", "SequenceClassification", use_dora=True),
    "qwen2 with checkpointing": partial(checkpointed, "qwen2", "CausalLM"),
}

# These need torchvision, as timm does.
WITH_TORCHVISION = {
    "timm resnet": partial(from_timm, "test_resnet"),
    "timm efficientnet": partial(from_timm, "test_efficientnet"),
    "timm nfnet": partial(from_timm, "test_nfnet"),
    "timm byobnet": partial(from_timm, "test_byobnet"),
    "timm convnextv2": partial(from_timm, "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm vit": partial(from_timm, "test_vit", img_size=64, depth=2),
    "timm mixer": partial(from_timm, "gmixer_12_224", 32, img_size=32),
    "timm eva02": partial(from_timm, "eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "torchvision resnet": partial(from_torchvision, lambda x: x.ResNet(x.resnet.BasicBlock, [1] * 4, 3)),
    "torchvision densenet": partial(from_torchvision, lambda x: x.DenseNet(4, (2, 2), 8, num_classes=3), 32),
    "torchvision squeezenet": partial(from_torchvision, lambda x: x.squeezenet1_1(num_classes=3)),
    "torchvision shufflenet": partial(from_torchvision, lambda x: x.ShuffleNetV2([2, 1, 1], [8, 16, 16, 16, 32], 3)),
    "torchvision vit": partial(from_torchvision, lambda x: x.VisionTransformer(16, 4, 2, 2, 16, 24, num_classes=3), 16),
    "torchvision swin": partial(
        from_torchvision, lambda x: x.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=3), 16
    ),
}
