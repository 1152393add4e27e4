"""QLoRA and 8-bit moments in the recipe, against plain transformers, peft and bitsandbytes."""

import importlib.util
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.finetune.adapters import WORDS, loss_of, save_adapter
from tests.finetune.support import assert_same_run, save_model
from tests.quantised import NF4

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def quantised(folder, **settings):
    config = BitsAndBytesConfig(**settings or NF4)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map={"": "cpu"})
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # or evaluation would round to bf16 on some machines
    return model


def save_quantised(base, folder, **settings):
    quantised(base, **settings).save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


def test_qlora_has_the_losses_of_a_plain_loop_and_resumes_without_the_base(short, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path / "adapter")
    options = {"adapter": adapter, "load_in_4bit": "true", "max_train_steps": 3, "checkpointing_steps": 1}
    whole = short("whole", lr_scheduler_type="constant", max_grad_norm=0, **options)

    model = peft.PeftModel.from_pretrained(quantised(llama), adapter, is_trainable=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3, weight_decay=0)
    ids = torch.tensor([[*AutoTokenizer.from_pretrained(llama)(WORDS).input_ids, 0]])
    for ours in whole.column("loss"):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert ours == pytest.approx(loss.item(), rel=1e-5)
    assert whole.results["eval_loss"] == loss_of(peft.PeftModel.from_pretrained(quantised(llama), whole.folder), llama)
    assert f"{2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 64):,} frozen in nf4" in whole.out
    assert all("lora_" in name for name in load_file(whole.folder / "step_1" / "adapter_model.safetensors"))

    again = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "resume_from_checkpoint": whole.folder / "step_1"}
    assert_same_run(short("resumed", **options, **again), whole)
    assert "--load_in_4bit was true" in short(fails=True, **options | again | {"load_in_4bit": None}).error


def test_dora_is_planned_on_a_4_bit_base_and_pissa_is_refused(short, llama, tmp_path):
    dora, _ = save_adapter(llama, tmp_path / "dora", use_dora=True)
    told = short(adapter=dora, load_in_4bit="true", dry_run="true").out
    assert "counts DoRA as plain LoRA" in told and "linear layers are in 4 bits" in told
    pissa, _ = save_adapter(llama, tmp_path / "pissa", init_lora_weights="pissa")
    assert "cannot be put on a quantised base" in short(fails=True, adapter=pissa, load_in_4bit="true").error


def test_a_merge_is_into_the_original_weights_and_reports_its_own_loss(short, llama):
    options = {"model_name_or_path": llama, "load_in_4bit": "true", "lora_rank": 2, "mixed_precision": "bf16"}
    options |= {"add_tokens": "<a>", "moments": "int8", "capture": "on", "max_train_steps": 4, "eval_precision": "fp32"}
    done = short(merge_lora="true", save_dtype="bf16", **options)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(done.folder / "step_4").merge_and_unload().bfloat16()
    torch.testing.assert_close(done.weights, expected.state_dict(), rtol=0, atol=0)
    assert "merged model (bf16, merged into the original weights)" in done.out and done.results["step_stats"]["replays"]
    assert AutoModelForCausalLM.from_pretrained(done.folder).dtype == torch.bfloat16
    exported = AutoModelForCausalLM.from_pretrained(done.folder, dtype=torch.float32)
    assert done.results["eval_loss"] == loss_of(exported, done.folder) != done.results["trained_eval_loss"]


@pytest.mark.parametrize(("family", "settings"), [("llama", NF4), ("gpt2", NF4), ("llama", {"load_in_8bit": True})])
def test_a_quantised_checkpoint_trains_and_is_merged_dequantised(family, settings, short, tmp_path, request):
    base = request.getfixturevalue(family)
    folder = save_quantised(base, tmp_path / "small", **settings)
    options = {"model_name_or_path": folder, "lora_rank": 2, "learning_rate": 1e-2}
    done = short(merge_lora="true", **options)
    stock = peft.PeftModel.from_pretrained(quantised(base, **settings), done.folder / "step_2")
    assert done.results["trained_eval_loss"] == loss_of(stock, base)
    assert "merged model (fp32, merged into the dequantised weights)" in done.out
    assert "quantization_config" not in (done.folder / "config.json").read_text()
    merged = loss_of(AutoModelForCausalLM.from_pretrained(done.folder, dtype=torch.float32), base).expected
    assert done.results["trained_eval_loss"] == pytest.approx(merged, abs=0.01)
    assert done.results["eval_loss"] == pytest.approx(merged, rel=2e-5)
    assert merged < done.results["initial_eval_loss"] - 0.1
    assert "quantised weights cannot be trained" in short("full", fails=True, model_name_or_path=folder).error


def with_quantization_config(base, folder, **settings):
    shutil.copytree(base, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def test_an_fp8_checkpoint_is_trained_dequantised(short, llama, tmp_path):
    folder = with_quantization_config(llama, tmp_path / "fp8", quant_method="fp8", weight_block_size=[16, 16])
    weights, plain = load_file(llama / "model.safetensors"), AutoModelForCausalLM.from_pretrained(llama)
    for name in [name for name in weights if "proj" in name]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        plain.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, folder / "model.safetensors")
    done = short(model_name_or_path=folder, lora_rank=2, merge_lora="true")
    assert done.results["initial_eval_loss"] == loss_of(plain, llama) and "dequantised as it loads" in done.out
    assert done.results["trained_eval_loss"] == loss_of(AutoModelForCausalLM.from_pretrained(done.folder), llama)


def test_an_mxfp4_checkpoint_is_exported_dequantised(short, tmp_path):
    base = save_model(tmp_path / "base", "gpt_oss", num_local_experts=2, num_experts_per_tok=1, num_hidden_layers=1)
    folder = with_quantization_config(base, tmp_path / "mxfp4", quant_method="mxfp4")
    weights = load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors")
    done = short(model_name_or_path=folder, lora_rank=2, merge_lora="true", max_train_steps=1)
    assert done.weights.keys() == load_file(base / "model.safetensors").keys()
    assert done.results["trained_eval_loss"] == loss_of(AutoModelForCausalLM.from_pretrained(done.folder), base)


def test_what_cannot_be_trained_is_refused(recipe, llama, tmp_path, monkeypatch):
    gptq = with_quantization_config(llama, tmp_path / "gptq", quant_method="gptq", bits=4)
    int8 = with_quantization_config(llama, tmp_path / "int8", quant_method="bitsandbytes", load_in_8bit=True)
    qlora = {"load_in_4bit": "true", "lora_rank": 2}
    for options, words in (
        ({"load_in_4bit": "true"}, "pass --lora_rank"),
        ({"model_name_or_path": gptq, "lora_rank": 2}, "is quantised with gptq"),
        (qlora | {"model_name_or_path": int8}, "leave out --load_in_4bit"),
        (qlora | {"lora_target_modules": "q_proj", "lora_modules_to_save": "mlp"}, "cannot be trained in full"),
    ):
        run = recipe(fails=True, **options)
        assert words in run.error and not run.folder.exists()
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *a: None if name == "bitsandbytes" else find(name, *a)
    )
    assert "pip install bitsandbytes" in recipe(fails=True, **qlora).error


def test_8_bit_moments_resume_exactly_and_may_change_on_resuming(recipe, tmp_path):
    options = {"model_name_or_path": save_model(tmp_path / "wide", hidden_size=128), "checkpointing_steps": 2}
    whole = recipe("whole", moments="int8", **options)
    options["resume_from_checkpoint"] = whole.folder / "step_2"
    assert_same_run(recipe("resumed", moments="int8", **options), whole)
    wide = recipe("fp32", **options)
    assert '--moments was "int8", is "auto"' in wide.out
    assert wide.results["eval_loss"] == pytest.approx(whole.results["eval_loss"], rel=1e-2)
    sizes = [(run.folder / "step_4" / "optimizer.bin").stat().st_size for run in (whole, wide)]
    assert sizes[0] < 0.6 * sizes[1] and "moments in int8" in whole.out


def test_fused_experts_are_quantised_adapted_and_merged(recipe, tmp_path):
    """The oracle is stock peft on a base whose weights have been through bitsandbytes and back."""
    import peft
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    from tests.data.support import CLEAN_TEXT, make_tokenizer
    from tests.finetune.support import TEXT, blocks_of, mean_loss

    base = save_model(tmp_path / "base", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    options = {"model_name_or_path": base, "lora_rank": 2, "load_in_4bit": True, "validation_file": TEXT}
    run = recipe(**options, max_eval_samples=3, gradient_checkpointing=True)
    assert "18,432 frozen in nf4" in run.out and run.results["check"]["status"] == "passed"
    assert sum("experts" in name and "lora_B" in name and bool(w.any()) for name, w in run.weights.items()) == 4
    model = AutoModelForCausalLM.from_pretrained(base)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, compress_statistics=True, quant_type="nf4"))
    held_out = blocks_of(CLEAN_TEXT, make_tokenizer(), 64)[:3]
    expected = mean_loss(peft.PeftModel.from_pretrained(model, run.folder), held_out).item()
    assert run.results["eval_loss"] == pytest.approx(expected, rel=1e-5)

    merged = recipe("merged", **options, max_eval_samples=3, merge_lora=True)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.folder).merge_and_unload()
    found = AutoModelForCausalLM.from_pretrained(merged.folder)
    torch.testing.assert_close(found.state_dict(), adapted.state_dict(), rtol=0, atol=1e-5)
