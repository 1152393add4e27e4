"""Models that are not causal LMs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel_ext import WeightedLoss
from tests.support import MODES, accelerator_on, assert_same, plain_loop, tiny_lm


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        block = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for _ in range(2)]
        self.blocks, self.drop, self.head = nn.Sequential(*block), nn.Dropout2d(0.2), nn.Conv2d(8, 4, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, image):
        features = self.blocks(F.max_pool2d(self.stem(image), 2))
        return {"out": F.interpolate(self.head(self.drop(features)), scale_factor=2.0), "features": features}


def segmentation_loss(model, batch):
    image, mask = batch
    logits = model(image)["out"]
    overlap = (logits.softmax(1) * F.one_hot(mask, 4).permute(0, 3, 1, 2)).mean()
    return F.cross_entropy(logits, mask) - overlap


@pytest.mark.parametrize("mode", MODES)
def test_segmentation_with_batch_norm_and_channels_last(mode, device):
    images = [torch.randn(2, 3, 8, 8, device=device).to(memory_format=torch.channels_last) for _ in range(6)]
    batches = [(image, torch.randint(4, (2, 8, 8), device=device)) for image in images]
    model, reference = Segmenter(), Segmenter().to(device)
    torch.manual_seed(1)
    plain_loop(segmentation_loss, reference, torch.optim.SGD(reference.parameters(), 0.1, 0.9), batches)
    accelerator = accelerator_on(device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    step = accelerator.make_step(segmentation_loss, model, optimizer, **MODES[mode])
    torch.manual_seed(1)
    for batch in batches:
        step(batch)
    assert_same(model, reference, 1e-5 if device == "cpu" else 2e-3)  # cuDNN convolves in TF32
    assert model.stem.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", ["capture", "both"])
def test_diffusion_trio(mode):
    diffusers = pytest.importorskip("diffusers")

    def train(mode):
        text_encoder = tiny_lm().model.eval().requires_grad_(False)
        vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval().requires_grad_(False)
        unet = diffusers.UNet2DConditionModel(
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("UpBlock2D",),
            mid_block_type=None,
            layers_per_block=1,
            norm_num_groups=4,
            attention_head_dim=2,
            cross_attention_dim=32,
        )
        noise_schedule = diffusers.DDPMScheduler()

        def loss_fn(unet, batch):
            latents = vae.encode(batch["image"]).latent_dist.sample()
            noise, times = torch.randn_like(latents), torch.randint(1000, (2,))
            text = text_encoder.norm(text_encoder.embed_tokens(batch["ids"]))
            guess = unet(noise_schedule.add_noise(latents, noise, times), times, text).sample
            return WeightedLoss(F.mse_loss(guess.float(), noise.float()), metrics={"latent": latents.mean()})

        accelerator = accelerator_on("cpu", "bf16")
        unet, *_, optimizer = accelerator.prepare(unet.half(), vae, text_encoder, torch.optim.AdamW(unet.parameters()))
        assert (unet.dtype, vae.quant_conv.weight.dtype) == (torch.float32, torch.bfloat16)
        step = accelerator.make_step(loss_fn, unet, optimizer, **MODES[mode])
        batches = [{"image": torch.randn(2, 3, 8, 8), "ids": torch.randint(99, (2, 4))} for _ in range(5)]
        return [step(batch).loss for batch in batches], step.stats.replays

    (losses, replays), (expected, _) = train(mode), train("eager")
    assert replays == 3
    assert_same(losses, expected, 0 if mode == "capture" else 1e-2)
