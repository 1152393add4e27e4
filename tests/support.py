"""Tiny models, batches, and a plain PyTorch loop that shares no code with accel_ext."""

import contextlib

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch import nn

from accel_ext import Accelerator

VOCABULARY = 128
DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16}
MODES = {
    "eager": {"compile": False, "capture": False},
    "compile": {"compile": True, "capture": False},
    "capture": {"compile": False, "capture": True},
    "both": {"compile": True, "capture": True},
}
EAGER, CAPTURE = MODES["eager"], MODES["capture"]


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def accelerator_on(device="cpu", mixed_precision="no", inductor=False, **kwargs):
    """Compiled tests trace with aot_eager unless they ask for Inductor, whose kernels take seconds each to build."""
    reset_accelerate()
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision=mixed_precision, **kwargs)
    if not inductor:
        make_step = accelerator.make_step

        def make_traced_step(*args, **options):
            step = make_step(*args, **options)
            if step._compiler is not None:
                step._compiler.backend = "aot_eager"
            return step

        accelerator.make_step = make_traced_step
    return accelerator


def tiny_config(family="llama", **overrides):
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family == "gpt2":
        sizes |= {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"max_position_embeddings": 64}
        if family != "gpt_neox":
            sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    return transformers.AutoConfig.for_model(family, **sizes | overrides)


def tiny_lm(family="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(family, **overrides)).train()


def token_batches(count, rows=2, tokens=16, device="cpu", seed=1):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (count, rows, tokens), generator=generator).to(device)
    return [{"input_ids": x, "labels": x.clone()} for x in ids]


def mlp(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 4))


def regression_batches(count, rows=6, device="cpu", seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "x": torch.randn(rows, 8, generator=generator).to(device),
            "y": torch.randn(rows, 4, generator=generator).to(device),
        }
        for _ in range(count)
    ]


def poisoned(batch):
    return {**batch, "y": batch["y"] * float("inf")}


def mse(model, batch):
    return nn.functional.mse_loss(model(batch["x"]).float(), batch["y"])


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def plain_loop(loss_fn, model, optimizer, batches, scheduler=None, precision="no", clip=None, accumulation=1):
    """The textbook loop. Returns the losses and the gradient norms."""
    device = next(model.parameters()).device.type
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    losses, norms = [], []
    for index, batch in enumerate(batches, 1):
        with torch.autocast(device, DTYPES[precision]) if DTYPES[precision] else contextlib.nullcontext():
            loss = loss_fn(model, batch)
        scaler.scale(loss / accumulation).backward()
        losses.append(loss.item())
        if index % accumulation == 0:
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf")).item())
            if torch.tensor(norms[-1]).isfinite():
                optimizer.step()
                if scheduler is not None:
                    scheduler.step()
            scaler.update()
            optimizer.zero_grad()
    return losses, norms


def stock_loop(accelerator, loss_fn, model, optimizer, batches, scheduler=None, clip=None):
    losses = []
    for batch in batches:
        with accelerator.accumulate(model):
            loss = loss_fn(model, batch)
            accelerator.backward(loss)
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def weights(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


def assert_same(ours, theirs, tolerance=0.0):
    ours, theirs = (weights(x) if isinstance(x, nn.Module) else x for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_device=False)


def assert_ranks_agree(state):
    everyone = [None, None]
    torch.distributed.all_gather_object(everyone, {name: value.cpu() for name, value in state.items()})
    assert_same(*everyone)
