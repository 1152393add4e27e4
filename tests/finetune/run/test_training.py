import math

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer

from accel_ext.finetune import Options
from accel_ext.finetune.run.optimizing import make_scheduler
from tests.data.support import CLEAN_ROWS, CLEAN_TEXT, ODD_FILES, chats, make_tokenizer, write_jsonl
from tests.finetune.support import TEXT, assert_same_run, blocks_of, mean_loss, save_model

BLOCKS = blocks_of(CLEAN_TEXT, make_tokenizer(), 64)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def loss_of(model, examples=BLOCKS):
    with torch.no_grad():
        return pytest.approx(mean_loss(model, examples).item(), rel=1e-5)


def replies(records):
    tokenizer = make_tokenizer()
    for record in records:
        ids = tokenizer.apply_chat_template(record["messages"]).input_ids
        asked = len(tokenizer.apply_chat_template(record["messages"][:-1], add_generation_prompt=True).input_ids)
        yield ids, [-100] * asked + ids[asked:-1] + [-100]


@pytest.mark.draws
def test_a_run_leaves_a_model_its_numbers_and_a_picture(recipe, llama):
    run = recipe(validation_file=TEXT, sample_tokens=6, sample_prompt="Entry 3", report_to="tensorboard", eval_steps=2)
    model, tokenizer = load(run.folder), AutoTokenizer.from_pretrained(run.folder)
    assert run.results["initial_eval_loss"] == loss_of(load(llama))
    assert run.results["eval_loss"] == loss_of(model) == run.results["trained_eval_loss"]
    assert run.results["eval_loss"] < run.results["initial_eval_loss"]
    assert run.results["perplexity"] == pytest.approx(math.exp(run.results["eval_loss"]))
    assert run.column("step") == [1, 2, 3, 4] and min(run.column("tokens_per_second")) > 0
    assert (run.folder / "loss.png").read_bytes().startswith(b"\x89PNG")

    prompt = tokenizer("Entry 3", return_tensors="pt")
    for name, source in (("sample_before", load(llama)), ("sample_after", model)):
        written = source.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert run.results[name] == tokenizer.decode(written) and repr(run.results[name]) in run.out

    events = EventAccumulator(str(run.folder / "logs" / "clm")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(run.column("loss"))
    assert [event.step for event in events.Scalars("eval_loss")] == [0, 2, 4]


def test_training_equals_a_plain_loop(recipe, tmp_path):
    """Each update is a whole epoch, so the order of rows does not matter."""
    start = save_model(tmp_path / "start", "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    settings = {"gradient_accumulation_steps": 99, "weight_decay": 5.0, "max_grad_norm": 0.5, "num_warmup_steps": 1}
    run = recipe(model_name_or_path=start, validation_file=TEXT, max_train_steps=None, num_train_epochs=4, **settings)

    model = load(start)
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == n] for n in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 5.0}, {"params": vectors, "weight_decay": 0.0}])
    for line, rate in zip(run.metrics, [0, 3e-3, 2e-3, 1e-3], strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = mean_loss(model, BLOCKS)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        expected = [loss.item(), norm.item(), rate]
        assert [line["loss"], line["grad_norm"], line["learning_rate"]] == pytest.approx(expected, rel=1e-5)
    assert run.results["eval_loss"] == loss_of(model)


@pytest.mark.parametrize("kind", ["linear", "cosine", "cosine_with_restarts", "polynomial", "constant_with_warmup"])
def test_a_run_can_be_all_warm_up(kind):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], 3e-3), []
    scheduler = make_scheduler(optimizer, Options(lr_scheduler_type=kind, num_warmup_steps=2), updates=2)
    for _ in range(2):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == [0, 1.5e-3]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_the_cpu_does(recipe, monkeypatch):
    on_cpu = recipe("cpu", max_train_steps=8)
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    on_gpu = recipe("gpu", max_train_steps=8)
    assert torch.cuda.get_device_name() in on_gpu.out and on_gpu.results["step_stats"]["replays"]
    for name in ("loss", "eval_loss"):
        assert on_gpu.column(name) == pytest.approx(on_cpu.column(name), rel=1e-4)


def test_weight_decay_spares_a_familys_own_norm_class(recipe):
    plain, decayed = (recipe(f"decay{rate}", weight_decay=rate, max_train_steps=1).weights for rate in (0, 1))
    assert {name for name in plain if torch.equal(plain[name], decayed[name])} == {n for n in plain if "norm" in n}


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", {}),
        ("mistral", {}),
        ("mistral", {"capture": "on"}),
        ("mistral", {"compile": "on", "capture": "on"}),
    ],
    ids=["llama", "sliding", "sliding-captured", "sliding-both"],
)
def test_packed_examples_have_the_loss_they_have_alone(family, mode, recipe, chat_file, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_ext.compile.compiler.backend_of", lambda plugin: "aot_eager")
    start = save_model(tmp_path / "start", family, **({"sliding_window": 8} if family == "mistral" else {}))
    data = {"train_file": chat_file, "validation_file": chat_file, "block_size": 128, "packing": "on"}
    run = recipe(model_name_or_path=start, gradient_accumulation_steps=99, learning_rate=0, **data, **mode)
    alone = loss_of(load(start), list(replies(chats(40))))
    assert "128 tokens, packed" in run.out
    assert run.results["initial_eval_loss"] == alone and run.column("loss") == [alone] * 4
    stats = run.results["step_stats"]
    assert bool(stats["compiles"]) == ("compile" in mode)
    assert bool(stats["replays"]) == ("capture" in mode)


def test_a_model_that_cannot_keep_examples_apart_gets_one_in_each_row(recipe, chat_file, tmp_path):
    start = save_model(tmp_path / "start", "bloom")
    options = {"model_name_or_path": start, "train_file": chat_file, "validation_file": chat_file, "block_size": 128}
    run = recipe(max_train_steps=1, **options)
    assert "one example each" in run.out
    assert run.results["initial_eval_loss"] == loss_of(load(start), list(replies(chats(40))))
    assert "--packing off" in recipe("forced", fails=True, packing="on", **options).error


def test_capture_and_activation_checkpointing_change_no_number(recipe, gpt2):
    options = {"model_name_or_path": gpt2, "max_train_steps": 8, "eval_steps": 3, "gradient_accumulation_steps": 2}
    eager = recipe("eager", **options)
    assert_same_run(eager, recipe("captured", capture="on", **options))
    recomputed = recipe("recomputed", gradient_checkpointing=True, **options)
    assert recomputed.column("loss") == pytest.approx(eager.column("loss"), rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_and_a_merged_model_both_hold_what_was_trained(family, recipe, request):
    start = request.getfixturevalue(family)
    options = {"model_name_or_path": start, "validation_file": TEXT, "lora_rank": 4, "lora_dropout": 0.1}
    adapter, merged = recipe("adapter", **options), recipe("merged", merge_lora=True, **options)
    assert adapter.results["eval_loss"] < adapter.results["initial_eval_loss"]
    assert all("lora_" in name for name in adapter.weights)
    assert adapter.results["eval_loss"] == loss_of(PeftModel.from_pretrained(load(start), adapter.folder))
    assert adapter.results["eval_loss"] == loss_of(load(merged.folder)) == merged.results["eval_loss"]


@pytest.mark.parametrize(("precision", "half"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_lora_has_a_half_base_fp32_adapters_and_is_replayed(
    precision, half, recipe, chat_file, tmp_path, sizes_of_graphs
):
    start = save_model(tmp_path / "start", dtype=torch.bfloat16)
    options = {"lora_rank": 4, "lora_modules_to_save": "lm_head", "mixed_precision": precision, "max_train_steps": 8}
    options |= {"model_name_or_path": start, "train_file": chat_file, "block_size": 128}
    run = recipe(capture="on", **options)
    assert f"frozen in {half}" in run.out and "trainable in float32" in run.out
    assert {weight.dtype for weight in run.weights.values()} == {torch.float32}
    assert run.results["step_stats"]["replays"] >= 4
    assert_same_run(run, recipe("eager", **options))


def test_frozen_weights_are_exported_as_they_came(recipe, llama):
    run = recipe(freeze=["embed_tokens", "layers.0", "*.q_proj"], mixed_precision="bf16")
    before, after = load_file(llama / "model.safetensors"), run.weights
    frozen = {name for name in before if "embed" in name or "layers.0." in name or "q_proj" in name}
    assert {name for name in before if torch.equal(before[name], after[name])} == frozen


@pytest.mark.parametrize("layout", ["fp32", "compact"])
def test_a_half_checkpoint_exports_its_masters_in_the_dtype_asked_for(layout, recipe, tmp_path):
    options = {"mixed_precision": "bf16", "master_weights": layout, "eval_precision": "fp32", "validation_file": TEXT}
    options["model_name_or_path"] = save_model(tmp_path / "start", dtype=torch.bfloat16, tie_word_embeddings=True)
    full, half = recipe("full", save_dtype="fp32", **options), recipe("half", **options)
    model = load(full.folder)
    assert model.dtype == torch.float32
    assert full.results["eval_loss"] == loss_of(model)
    if layout == "compact":  # It evaluates the half weights, which are the masters rounded.
        model.load_state_dict({name: weight.bfloat16() for name, weight in model.state_dict().items()})
    assert full.results["trained_eval_loss"] == loss_of(model)
    assert not any(torch.equal(weight, weight.bfloat16().float()) for weight in full.weights.values())
    assert load(half.folder).dtype == torch.bfloat16
    torch.testing.assert_close(
        half.weights, {k: weight.bfloat16() for k, weight in full.weights.items()}, rtol=0, atol=0
    )


def test_early_stopping_exports_the_best_model(recipe, tmp_path):
    (tmp_path / "other.txt").write_text(other := "the orchard had visitors; QUIZ, JINX & VEX! " * 6)
    run = recipe(
        validation_file=tmp_path / "other.txt",
        max_train_steps=200,
        learning_rate=1e-2,
        eval_steps=2,
        early_stopping_patience=2,
    )
    losses = run.column("eval_loss")
    assert len(run.metrics) < 200 and losses.index(min(losses)) == len(losses) - 3
    exported = loss_of(load(run.folder), blocks_of(other, make_tokenizer(), 64))
    assert run.results["trained_eval_loss"] == min(losses) == exported == run.results["eval_loss"]


def test_from_scratch_the_embeddings_grow_to_fit_the_tokenizer(recipe, llama, tmp_path):
    small = save_model(tmp_path / "small")
    (small / "config.json").write_text((small / "config.json").read_text().replace('size": 384', 'size": 100'))
    run = recipe(model_name_or_path=None, config_name=small, tokenizer_name=llama, validation_file=TEXT)
    model = load(run.folder)
    assert model.config.vocab_size == 384 and run.results["trained_eval_loss"] == loss_of(model)


def test_a_data_set_trains_like_its_file(recipe, chat_file, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_bytes(chat_file.read_bytes())
    expected = recipe("file", train_file=chat_file)
    for name in ("first", "second"):
        run = recipe(name, train_file=None, dataset_name=tmp_path / "set")
        assert_same_run(run, expected)
        assert ("(cached)" in run.out) == (name == "second")


def test_a_stream_of_a_small_corpus_trains_like_its_cache(recipe):
    assert_same_run(recipe("cached", max_train_steps=14), recipe("streamed", max_train_steps=14, streaming=True))


def test_a_dry_run_needs_no_weights_and_writes_no_run(recipe, tmp_path):
    start = save_model(tmp_path / "start")
    (start / "model.safetensors").unlink()
    data = write_jsonl(tmp_path / "a.jsonl", [*({"prompt": who, "completion": "The clerk."} for who in "ab"), {}])
    run = recipe(model_name_or_path=start, train_file=data, dry_run=True, gpu_memory="24GiB", lora_rank=2)
    assert "<|start|>assistant [[The clerk.<|end|>]]" in " ".join(run.out.split())
    assert "skipped 1 row" in run.out and "activations" in run.out and "24.0" in run.out
    assert not run.folder.exists()


def test_packing_on_keeps_the_documents_of_plain_text_apart(recipe, llama, tmp_path):
    texts = [" ".join(row.split()[:5]) for row in CLEAN_ROWS[:4]]
    held_out = write_jsonl(tmp_path / "held.jsonl", [{"text": text} for text in texts])
    flags = {"train_file": ODD_FILES / "clean.jsonl", "validation_file": held_out, "block_size": 128}
    apart, joined = recipe("apart", packing="on", **flags), recipe("joined", **flags)
    tokenizer, model = AutoTokenizer.from_pretrained(llama), AutoModelForCausalLM.from_pretrained(llama)
    alone = mean_loss(model, [([*tokenizer(text).input_ids, tokenizer.eos_token_id],) * 2 for text in texts]).item()
    assert apart.results["initial_eval_loss"] == pytest.approx(alone, rel=1e-5) != joined.results["initial_eval_loss"]
    assert "kept apart" in apart.out
