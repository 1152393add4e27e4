"""Each private API that `_compat` leans on still does what we need of it."""

import importlib
import inspect
import subprocess
import sys

import accelerate
import pytest
import torch
from torch import nn

from accel_ext import _compat
from accel_ext.capture.audit import Audit
from tests.support import mlp, tiny_lm


def test_dict_versions_change_with_each_write():
    table = {"a": 1}
    writes = [("update", {"a": 2}), ("clear",), ("update", {"a": 1, "b": 2}), ("pop", "a"), ("setdefault", "c", 3)]
    for method, *arguments in [*writes, ("__setitem__", "b", 4), ("popitem",), ("__delitem__", "b")]:
        before = _compat.dict_versions([table])
        assert _compat.dict_versions([table]) == before
        getattr(table, method)(*arguments)
        assert _compat.dict_versions([table]) != before


def test_tensor_internals():
    tensor = torch.ones(4)
    view, alias = tensor[1:], tensor.data
    view.add_(1)
    assert (_compat.version_of(tensor), _compat.version_of(alias)) == (1, 0)
    assert _compat.storage_id(view) == _compat.storage_id(tensor) != _compat.storage_id(tensor.clone())
    pin = _compat.pin_storage_id(torch.ones(1))
    assert pin.expired()
    with _compat.FakeTensorMode():
        assert not _compat.has_values(torch.ones(1))
    assert _compat.has_values(tensor) and not _compat.has_values(tensor.to("meta"))
    assert _compat.written_arguments(torch.ops.aten.add.out, (view, view), {"out": alias})[0] is alias
    assert _compat.is_operator(torch.ops.aten.add.out) and not _compat.is_operator(torch.ops.higher_order.cond)


def test_a_cast_is_traced_to_its_weight_unless_it_was_written_to():
    weight = torch.ones(2, 3, requires_grad=True)
    assert _compat.leaf_cast_to(weight.bfloat16().t()) is weight
    assert all(_compat.leaf_cast_to(x) is None for x in (weight, (weight * 2).bfloat16(), weight.bfloat16().mul_(2)))


def test_unobserved_hides_work_from_both_kinds_of_mode():
    audit = Audit(torch.device("cpu"), strict=False)
    with audit.watching("here"):
        with _compat.unobserved():
            torch.ones(1).tolist()
        assert not audit.trace and not audit.hazards
        torch.ones(1).tolist()
    assert audit.trace and audit.hazards


def test_scaler_internals():
    scaler, model = torch.amp.GradScaler("cpu", init_scale=8.0), mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scale, _ = _compat.scaler_tensors(scaler, torch.device("cpu"))
    _compat.update_scale(scaler, torch.ones(()))
    assert scale == scaler.get_scale() == 4
    scaler.scale(model(torch.ones(8)).sum()).backward()
    scaler.unscale_(optimizer)
    assert (_compat.scaler_stage(scaler, optimizer), _compat.scaler_found_inf(scaler, optimizer)) == ("UNSCALED", [0])
    _compat.scaler_record(scaler, optimizer, "STEPPED", torch.ones(()))
    scaler.update()
    assert scale == 2 and _compat.scaler_stage(scaler, optimizer) == "READY"


@pytest.mark.filterwarnings("error:Detected call")
def test_optimizer_and_module_internals():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    _compat.mark_optimizer_stepped(optimizer)
    schedule.step()

    def hook(*_):
        pass

    optimizer.register_step_post_hook(hook)
    model.register_state_dict_post_hook(hook)
    model.register_forward_hook(hook)
    assert _compat.step_hooks(optimizer) == [hook] and _compat.has_state_dict_hook(model, hook)
    assert [len(table) for table in _compat.member_tables(model)] == [0, 0, 5]
    tables = _compat.HookTables(list(model.modules()))
    assert tables.read() == [(model, False, hook)]
    model[0].bias.register_hook(hook)
    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        assert tables.read() == [(None, True, hook), (model, False, hook), (id(model[0].bias), False, hook)]
    assert list(_compat.hooks_kept([model, model[0]], lambda _: False)) == [(model, "_forward_hooks", {})]
    assert "_forward_hooks" in _compat.MODULE_INTERNALS and (lambda: _compat.calling_module())() == __name__
    assert _compat.has_gradient_hooks(model[0].bias) and not _compat.has_gradient_hooks(model[0].weight)
    assert len(_compat.own_tensors(nn.BatchNorm1d(2))) == 5 and isinstance(nn.InstanceNorm1d(2), _compat.NORM_BASES)
    assert _compat.without_compile_wrapper(torch.compile(model)) is model
    model.compile()
    assert _compat.is_compiled_in_place(model) and _compat.COMPILED_CALL in vars(model)


def test_compiler_internals():
    def broken(x):
        torch._dynamo.graph_break()
        return x + 1

    failures, known = [], len(_compat.graph_breaks())
    compiled = _compat.dynamo_compile(broken, lambda graph, _: graph.forward, None, failures.append)
    with _compat.compiler_settings():
        compiled(torch.ones(2))
        compiled(torch.ones(2, dtype=torch.int64))
    assert "dtype" in failures[0].reason and _compat.graph_breaks()[known].user_stack[-1].filename == __file__
    assert issubclass(torch._dynamo.exc.BackendCompilerFailed, _compat.dynamo_error())


def test_a_dispatch_mode_sees_an_inductor_graph_as_one_call():
    class Calls(_compat.TorchDispatchMode):
        supports_higher_order_operators, seen = True, ()

        @classmethod
        def ignore_compile_internals(cls):
            return True

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen += (_compat.is_compiled_call(func),)
            return args[0](args[1])

    compiled, ones = torch.compile(lambda x: x.relu() + 1, options=_compat.VISIBLE_TO_DISPATCH), torch.ones(2)
    compiled(ones)
    with Calls() as calls:
        result = compiled(ones)
    assert calls.seen == (True,) and result.tolist() == [2, 2]


def test_accelerate_internals():
    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(mlp())
    assert _compat.prepared(accelerator, "models") == [model] and _compat.is_prepared(model)
    assert not _compat.has_load_hooks(accelerator)
    accelerator.register_load_state_pre_hook(print)
    assert _compat.has_load_hooks(accelerator)


@pytest.mark.filterwarnings("error::FutureWarning")
def test_transformers_internals():
    model = tiny_lm()
    assert vars(model.config)[_compat.ATTENTION_NAME] == "sdpa"
    vars(model)[_compat.LOSS_FUNCTION] = print
    assert model.loss_function is print
    _compat.checkpointing_switch(model)({"use_reentrant": False})
    assert model.model.layers[0].gradient_checkpointing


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
    assert _compat.compile_graph(None, [], "inductor", None, {})[key] is False
    assert _compat.compile_graph(None, [], "inductor", None, {key: True})[key] is True
    assert key in torch._inductor.list_options()
