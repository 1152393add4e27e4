"""Answering TRL's call for per-token log-probabilities with an unpadded forward pass.

TRL's losses ask for `model(..., labels=labels, fused_lm_head=True)`. With that call served here, the losses themselves
and all that they log stay TRL's own code.
"""

from typing import Any

from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from accel_ext.causal_lm.head.chunked import STATISTICS
from accel_ext.causal_lm.head.intercept import plain_projection
from accel_ext.causal_lm.logprobs import token_statistics
from accel_ext.causal_lm.model.calling import inspect_model
from accel_ext.causal_lm.unpadding.batches import unpad
from accel_ext.check.sample import IGNORED

from . import overrides
from .next_token import is_causal_lm

_BATCH = {"input_ids", "attention_mask", "labels"}


class FusedHead:
    """Stands in for `model`, which is `plain` in any wrapper. `describes` adds the statistics that TRL logs."""

    def __init__(self, model: nn.Module, plain: nn.Module, describes: bool) -> None:
        self._model, self._plain, self._describes = model, plain, describes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **arguments: Any) -> Any:
        is_usual = arguments.keys() == {*_BATCH, "use_cache", "fused_lm_head"} and arguments["fused_lm_head"]
        if not (is_usual and is_causal_lm(self._plain) and overrides.has_the_librarys_forward(self._plain)):
            return self._model(**arguments)
        known, batch = inspect_model(self._model), {name: arguments[name] for name in _BATCH}
        if known.inner is None or known.capabilities.has_users_code:
            return self._model(**arguments)
        if plain_projection(known.inner.get_output_embeddings()) is not None and known.takes_over_the_head():
            found = token_statistics(known, unpad(self._model, batch), self._describes)
        else:
            arguments["labels"] = (sampled := known.sampled(batch))["labels"]  # A check compares only a few labels.
            if (index := known.needed_tokens(sampled)) is None:
                return self._model(**arguments)
            found = self._of_some_tokens(arguments, index)
        return _as_output({name: values[:, 1:] for name, values in found.items()}, batch["labels"][:, 1:] != IGNORED)

    def _of_some_tokens(self, arguments: dict[str, Any], index: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Run TRL's own head on the tokens at `index`, and return its values in the shape of the whole batch."""
        output, found = self._model(**arguments | {name: arguments[name][index] for name in _BATCH}), {}
        for name in ("log_probs", *STATISTICS):
            if (values := output.get(name)) is not None:
                found[name] = values.new_zeros(arguments["labels"].shape)
                found[name][index[0], index[1][:, 1:]] = values
        return found


def _as_output(found: dict[str, Tensor], labelled: Tensor) -> FusedCausalLMOutput:
    found |= {"is_top1": found["is_top1"].bool()} if "is_top1" in found else {}
    return FusedCausalLMOutput(loss=-found["log_probs"].sum() / labelled.sum(), label_mask=labelled, **found)
