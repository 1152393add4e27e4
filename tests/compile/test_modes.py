"""Profiles, fallbacks and `explain()`."""

import inspect

import pytest
import torch
from accelerate.utils import TorchDynamoPlugin

from accel_ext import CaptureError
from accel_ext.causal_lm import causal_lm_loss
from accel_ext.compile.modes import resolve_modes
from tests.support import (
    MODES,
    accelerator_on,
    assert_same,
    mlp,
    mse,
    plain_loop,
    regression_batches,
    tiny_lm,
    token_batches,
)


@pytest.mark.parametrize(
    ("backend", "mode", "kind", "own_loss", "expected"),
    [
        ("eager", "default", "cuda", False, (False, False)),
        ("inductor", "default", "cpu", True, (True, False)),
        ("inductor", "reduce-overhead", "cuda", True, (True, True)),
        ("cudagraphs", "default", "cpu", True, (False, True)),
        ("no", "default", "cpu", False, (False, False)),
        ("no", "default", "cuda", False, (True, True)),
        ("no", "default", "cuda", True, (True, False)),
    ],
)
def test_none_follows_the_profile(backend, mode, kind, own_loss, expected):
    plugin = TorchDynamoPlugin(backend=backend, mode=mode)
    assert tuple(m.on for m in resolve_modes(None, None, plugin, torch.device(kind), own_loss, False)) == expected


@pytest.mark.parametrize("regional", [False, True])
def test_step_replaces_the_compile_wrapper_of_prepare(regional):
    plugin = TorchDynamoPlugin(backend="aot_eager", use_regional_compilation=regional)
    accelerator, model = accelerator_on(dynamo_plugin=plugin), tiny_lm(attention_dropout=0.5)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0))
    step = accelerator.make_step(causal_lm_loss, model, optimizer, compile=False, capture=True)
    model.eval()
    batch, graphs = token_batches(1)[0], torch._dynamo.utils.counters["stats"]["unique_graphs"]
    losses = [step(batch).loss.item() for _ in range(4)]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
    assert losses == pytest.approx([tiny_lm().eval()(**batch).loss.item()] * 4)
    assert causal_lm_loss(model, batch).loss.item() == pytest.approx(losses[0])
    assert list(accelerator.get_state_dict(model)) == list(tiny_lm().state_dict())


@pytest.mark.parametrize("compile", [True, None])
def test_without_a_cpp_compiler(compile):
    batches, reference, model = regression_batches(3), mlp(), mlp()
    accelerator = accelerator_on(inductor=True, dynamo_backend="inductor")
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(mse, model, optimizer, compile=compile)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)}),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        if compile:
            with pytest.raises(CaptureError, match=r"C\+\+ compiler"):
                step(batches[0])
        else:
            with pytest.warns(UserWarning, match=r"support\.py:\d+.*without compilation") as caught:
                for batch in batches:
                    step(batch)
            assert sum("without compilation" in str(warning.message) for warning in caught) == 1
            plain_loop(mse, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    assert_same(accelerator.get_state_dict(model), reference, 1e-6)


def test_explain_names_host_reads_graph_breaks_and_recompiles():
    def loss_fn(model, batch):
        loss = mse(model, batch)
        if loss > 100:
            loss = loss / 2
        loss.tolist()
        return loss

    line = inspect.getsourcelines(loss_fn)[1]
    accelerator, model = accelerator_on(), mlp(dropout=0.5)
    step = accelerator.make_step(
        loss_fn, *accelerator.prepare(model, torch.optim.AdamW(model.parameters())), compile=True
    )
    for rows in (4, 5):
        step(regression_batches(1, rows)[0])
    random_state = torch.get_rng_state()
    text = step.explain()
    assert torch.equal(random_state, torch.get_rng_state())
    for expected in ("Graph break at {}:{}", "capture at {}:{}"):
        assert expected.format(__file__, line + 2) in text
    assert f"capture at {__file__}:{line + 4}" in text and f"Recompile at {__file__}:{line}" in text


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_out_of_memory_in_backward_leaves_the_weights_and_gives_advice(mode):
    def explode(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    batches, reference, model, accelerator = regression_batches(3), mlp(), mlp(), accelerator_on()
    step = accelerator.make_step(mse, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1)), **mode)
    with model[0].weight.register_post_accumulate_grad_hook(explode):  # noqa: SIM117
        with pytest.raises(torch.OutOfMemoryError, match=r"(?s)CUDA out of memory\..*compact.*checkpointing.*int8"):
            step(batches[0])
    for batch in batches:
        step(batch)
    plain_loop(mse, reference, torch.optim.SGD(reference.parameters(), 0.1), batches)
    assert_same(model, reference, 1e-6)


@pytest.mark.parametrize(("mode", "added_at"), [("compile", 0), ("compile", 4), ("both", 4)])
def test_a_hook_inside_one_compiled_block_runs(mode, added_at):
    losses = []
    for options in (MODES["eager"], MODES[mode]):
        accelerator, model = accelerator_on(), tiny_lm()
        prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        step = accelerator.make_step(causal_lm_loss, *prepared, **options)
        for index, batch in enumerate(token_batches(8)):
            if index == added_at:
                model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: 50 * output)
            losses.append(step(batch).loss.item())
    assert losses[8:] == pytest.approx(losses[:8], rel=1e-5)


def test_a_compiled_step_on_the_tape_runs_no_python_and_refuses_a_host_read_in_backward():
    accelerator, model, calls = accelerator_on(), tiny_lm(), []
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    step = accelerator.make_step(causal_lm_loss, *prepared, **MODES["both"])
    model.lm_head.weight.register_hook(lambda gradient: calls.append(None))
    for batch in token_batches(6):
        step(batch)
    assert len(calls) == 4  # two to warm up, the recording, and the run that its next replay is compared with
    model.lm_head.weight.register_hook(lambda gradient: gradient / gradient.max().item())
    with pytest.raises(CaptureError, match=r"test_modes.py:\d+: a value is read"):
        for batch in token_batches(3):
            step(batch)
