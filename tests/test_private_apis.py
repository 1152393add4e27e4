"""Each private API that `_private` leans on still does what we need of it."""

import importlib
import inspect
import subprocess
import sys

import accelerate
import pytest
import torch
from torch import nn

from accel_ext._private import cpython, hf_accelerate, hf_transformers, torch_dynamo, torch_nn, torch_ops, torch_optim
from accel_ext.capture.audit.hazards import Audit
from tests.support import mlp, tiny_lm


def test_dict_versions_change_with_each_write():
    table = {"a": 1}
    writes = [("update", {"a": 2}), ("clear",), ("update", {"a": 1, "b": 2}), ("pop", "a"), ("setdefault", "c", 3)]
    for method, *arguments in [*writes, ("__setitem__", "b", 4), ("popitem",), ("__delitem__", "b")]:
        before = cpython.dict_versions([table])
        assert cpython.dict_versions([table]) == before
        getattr(table, method)(*arguments)
        assert cpython.dict_versions([table]) != before


def test_tensor_internals():
    tensor = torch.ones(4)
    view, alias = tensor[1:], tensor.data
    view.add_(1)
    assert (torch_ops.version_of(tensor), torch_ops.version_of(alias)) == (1, 0)
    assert torch_ops.storage_id(view) == torch_ops.storage_id(tensor) != torch_ops.storage_id(tensor.clone())
    pin = torch_ops.pin_storage_id(torch.ones(1))
    assert pin.expired()
    with torch_ops.FakeTensorMode():
        assert not torch_ops.has_values(torch.ones(1))
    assert torch_ops.has_values(tensor) and not torch_ops.has_values(tensor.to("meta"))
    assert torch_ops.written_arguments(torch.ops.aten.add.out, (view, view), {"out": alias})[0] is alias
    assert torch_ops.is_operator(torch.ops.aten.add.out) and not torch_ops.is_operator(torch.ops.higher_order.cond)


def test_a_cast_is_traced_to_its_weight_unless_it_was_written_to():
    weight = torch.ones(2, 3, requires_grad=True)
    assert torch_ops.leaf_cast_to(weight.bfloat16().t()) is weight
    assert all(torch_ops.leaf_cast_to(x) is None for x in (weight, (weight * 2).bfloat16(), weight.bfloat16().mul_(2)))


def test_unobserved_hides_work_from_both_kinds_of_mode():
    audit = Audit(torch.device("cpu"), strict=False)
    with audit.watching("here"):
        with torch_ops.unobserved():
            torch.ones(1).tolist()
        assert not audit.trace and not audit.hazards
        torch.ones(1).tolist()
    assert audit.trace and audit.hazards


def test_scaler_internals():
    scaler, model = torch.amp.GradScaler("cpu", init_scale=8.0), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scale, _ = torch_optim.scaler_tensors(scaler, torch.device("cpu"))
    torch_optim.update_scale(scaler, torch.ones(()))
    assert scale == scaler.get_scale() == 4
    scaler.scale(model(torch.ones(8)).sum()).backward()
    scaler.unscale_(optimizer)
    assert (torch_optim.scaler_stage(scaler, optimizer), torch_optim.scaler_found_inf(scaler, optimizer)) == (
        "UNSCALED",
        [0],
    )
    torch_optim.scaler_record(scaler, optimizer, "STEPPED", torch.ones(()))
    scaler.update()
    assert scale == 2 and torch_optim.scaler_stage(scaler, optimizer) == "READY"


@pytest.mark.filterwarnings("error:Detected call")
def test_optimizer_and_module_internals():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch_optim.mark_optimizer_stepped(optimizer)
    schedule.step()

    def hook(*_):
        pass

    optimizer.register_step_post_hook(hook)
    model.register_state_dict_post_hook(hook)
    model.register_forward_hook(hook)
    assert torch_optim.step_hooks(optimizer) == [hook] and torch_nn.has_state_dict_hook(model, hook)
    assert [len(table) for table in torch_nn.member_tables(model)] == [0, 0, 5]
    tables = torch_nn.HookTables(list(model.modules()))
    assert tables.read() == [(model, False, hook)]
    model[0].bias.register_hook(hook)
    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        assert tables.read() == [(None, True, hook), (model, False, hook), (id(model[0].bias), False, hook)]
    assert list(torch_nn.hooks_kept([model, model[0]], lambda _: False)) == [(model, "_forward_hooks", {})]
    assert "_forward_hooks" in torch_nn.MODULE_INTERNALS and (lambda: cpython.calling_module())() == __name__
    assert torch_nn.has_gradient_hooks(model[0].bias) and not torch_nn.has_gradient_hooks(model[0].weight)
    assert len(torch_nn.own_tensors(nn.BatchNorm1d(2))) == 5 and isinstance(nn.InstanceNorm1d(2), torch_nn.NORM_BASES)
    assert torch_nn.without_compile_wrapper(torch.compile(model)) is model
    model.compile()
    assert torch_nn.is_compiled_in_place(model) and torch_nn.COMPILED_CALL in vars(model)


def test_compiler_internals():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    failures, known = [], len(torch_dynamo.graph_breaks())
    compiled = torch_dynamo.dynamo_compile(broken, lambda graph, _: graph.forward, None, failures.append)
    with torch_dynamo.compiler_settings():
        compiled(torch.ones(2))
        compiled(torch.ones(2, dtype=torch.int64))
    assert "dtype" in failures[0].reason and torch_dynamo.graph_breaks()[known].user_stack[-1].filename == __file__
    assert issubclass(torch._dynamo.exc.BackendCompilerFailed, torch_dynamo.dynamo_error())


def test_a_dispatch_mode_sees_an_inductor_graph_as_one_call():
    class Calls(torch_ops.TorchDispatchMode):
        supports_higher_order_operators, seen = True, ()

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen += (torch_ops.is_compiled_call(func),)
            return args[0](args[1])

    compiled, ones = torch.compile(lambda x: x.relu() + 1, options=torch_ops.VISIBLE_TO_DISPATCH), torch.ones(2)
    compiled(ones)
    with Calls() as calls:
        result = compiled(ones)
    assert calls.seen == (True,) and result.tolist() == [2, 2]


def test_accelerate_internals():
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(mlp())
    assert hf_accelerate.prepared(accelerator, "models") == [model] and hf_accelerate.is_prepared(model)
    assert not hf_accelerate.has_load_hooks(accelerator)
    accelerator.register_load_state_pre_hook(print)
    assert hf_accelerate.has_load_hooks(accelerator)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_transformers_internals():
    model = tiny_lm()
    assert vars(model.config)[hf_transformers.ATTENTION_NAME] == "sdpa"
    vars(model)[hf_transformers.LOSS_FUNCTION] = print
    assert model.loss_function is print
    hf_transformers.checkpointing_switch(model)({"use_reentrant": False})
    assert model.model.layers[0].gradient_checkpointing
    assert callable(vars(model.model.layers[0])[hf_transformers.CHECKPOINT_FUNCTION])


@pytest.mark.processes
def test_import_needs_only_torch_and_accelerate():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['transformers', 'datasets', 'peft']))"
    subprocess.run([sys.executable, "-c", f"{blocked}; import accel_ext"], check=True)


def test_the_allocator_calls_that_torchs_own_graph_trees_make():
    """A CPU build has no such functions to call, but it has the Python that calls them."""
    source = inspect.getsource(importlib.import_module("torch._inductor.cudagraph_trees"))
    calls = ("clearCublasWorkspaces", "beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool")
    assert all(f"torch._C._cuda_{call}(" in source for call in calls)
    assert all(f'"{key}"' in source for key in ("segment_pool_id", "active_allocated"))


def test_mix_order_reduction_is_off_unless_asked_for(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *_, config_patches: config_patches)
    key = "triton.mix_order_reduction"
    assert torch_dynamo.compile_graph(None, [], "inductor", None, {})[key] is False
    assert torch_dynamo.compile_graph(None, [], "inductor", None, {key: True})[key] is True
    assert key in torch._inductor.list_options()
