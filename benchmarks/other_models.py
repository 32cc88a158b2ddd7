"""Models of other kinds than those in real_models.py, in the same form. They show whether a gain is general."""

import torch
from real_models import Loss, image, text


class OwnLoss(Loss):
    def forward(self, **batch):
        return self.net(**batch).loss


def from_config(kind, task, batch, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **options)
    return OwnLoss(getattr(transformers, f"AutoModelFor{task}").from_config(config)), batch


def t5_small():
    mask = (torch.arange(128) < torch.linspace(128, 64, 4)[:, None]).long()
    labels = torch.randint(5, 32000, (4, 64)).masked_fill(mask[:, ::2] == 0, -100)
    batch = {"input_ids": torch.randint(5, 32000, (4, 128)), "attention_mask": mask, "labels": labels}
    return from_config("t5", "Seq2SeqLM", batch, decoder_start_token_id=0)


def whisper_tiny():
    batch = {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(50000, (1, 48))}
    return from_config("whisper", "SpeechSeq2Seq", batch)


def wav2vec2():
    batch = {"input_values": torch.randn(2, 32000), "labels": torch.randint(2, (2,))}
    return from_config("wav2vec2", "AudioClassification", batch, layerdrop=0.0, mask_time_prob=0.0)


OTHER_MODELS = {
    "t5_small": t5_small,
    "modernbert": lambda: text("modernbert", "MaskedLM", 2, 256, num_hidden_layers=6),
    "whisper_tiny": whisper_tiny,
    "wav2vec2": wav2vec2,
    "convnext_tiny": lambda: image("convnext_tiny", 4),
    "swin_tiny": lambda: image("swin_tiny_patch4_window7_224", 4),
    "densenet121": lambda: image("densenet121", 4),
    "mobilenetv3": lambda: image("mobilenetv3_small_100", 16),
}
