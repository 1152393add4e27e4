"""Cross-entropy over the output projection, a chunk of tokens at a time, so that the logits never exist whole."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..optim.gradients import Compile, compiled
from ..step.context import StepContext, current_step

IGNORED = -100
# Logits per chunk. A GPU wants large products, and this keeps an fp32 chunk under 1 GiB; a CPU wants its cache.
_CHUNK_LOGITS = {"cpu": 1 << 23, "gpu": 15 << 24}
_TINY_LOGITS = 1 << 18  # up to here a chunk costs more in calls than it saves in memory
_VOCABULARY_ALIGNMENT = 64

planned_device: ContextVar[str | None] = ContextVar("planned_device", default=None)  # set by a memory plan


class LogitRule(NamedTuple):
    """What a model family does to its logits: `softcap * tanh(logits * multiplier / softcap)`."""

    multiplier: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.multiplier != 1:
            logits = logits * self.multiplier
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def _chunk_size(tokens: int, vocabulary: int, device: torch.device) -> int:
    """Equal chunks, so that one compiled kernel serves them all."""
    kind = "cpu" if (planned_device.get() or device.type) == "cpu" else "gpu"
    most = max(8, _CHUNK_LOGITS[kind] // vocabulary // 8 * 8)
    fewest = max(2 if tokens * vocabulary <= _TINY_LOGITS else 4, -(-tokens // most))
    for count in range(fewest, 2 * fewest):
        if tokens % (count * 8) == 0:
            return tokens // count
    return -(-tokens // fewest)


def softmax_chunk(
    logits: Tensor, labels: Tensor, factor: Tensor | None, rule: LogitRule, vocabulary: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The summed loss, the number of right guesses, and `factor` times the loss's gradient by the logits."""
    counted = labels != IGNORED
    targets = torch.where(counted, labels, 0).unsqueeze(1)
    scores = capped = rule(logits.float())
    columns = torch.arange(logits.shape[1], device=logits.device)
    if logits.shape[1] != vocabulary:
        scores = scores.masked_fill(columns >= vocabulary, float("-inf"))
    correct = (scores.max(dim=1).indices == labels).sum()
    log_probabilities = scores.log_softmax(dim=1)
    loss = -torch.where(counted, log_probabilities.gather(1, targets).squeeze(1), 0.0).sum()
    if factor is None:
        return loss, correct, None
    if torch.compiler.is_compiling():  # a scatter would split the fused kernel
        gradient = log_probabilities.exp() - (columns == targets).float()
    else:
        gradient = log_probabilities.exp_().scatter_add_(1, targets, torch.full_like(targets, -1, dtype=torch.float32))
    if rule.softcap is not None:
        gradient.mul_(1 - (capped / rule.softcap).square())
    gradient.mul_((counted * (factor * rule.multiplier)).unsqueeze(1))
    return loss, correct, gradient.to(logits.dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_((left @ right)[: len(total)])  # less the rows that pad the vocabulary


class _Job(NamedTuple):
    rule: LogitRule
    dtype: torch.dtype
    compile: Compile
    needs: tuple[bool, ...]  # gradients of the hidden states, the weight and the bias
    weight_gradient: Tensor | None  # the step's own buffer, which saves a vocabulary x width tensor
    half_weight: Tensor | None  # the step's own copy, which saves a cast


def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, factor: Tensor | None, job: _Job
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    vocabulary, tokens = len(weight), len(hidden)
    # Half products run at full rate only on aligned sizes, and GPT-2's 50,257 is odd.
    extra = -vocabulary % _VOCABULARY_ALIGNMENT if job.dtype.itemsize == 2 and vocabulary % 8 else 0
    size = _chunk_size(tokens, vocabulary + extra, hidden.device)

    def padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
        return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows), value=value) if rows else tensor

    hidden, labels = padded(hidden.to(job.dtype), -tokens % size), padded(labels, -tokens % size, IGNORED)
    weight = padded(weight.to(job.dtype) if job.half_weight is None else job.half_weight, extra)
    bias = None if bias is None else padded(bias.to(job.dtype), extra)
    needs = job.needs if factor is not None else (False, False, False)
    by_hidden = torch.empty_like(hidden) if needs[0] else None
    by_weight = job.weight_gradient
    if by_weight is None and needs[1]:
        by_weight = weight.new_zeros(vocabulary, weight.shape[1], dtype=torch.float32)
    by_bias = torch.zeros_like(bias, dtype=torch.float32) if needs[2] and bias is not None else None
    kernel = compiled(softmax_chunk, job.compile)
    results = []
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            *result, by_logits = kernel(
                F.linear(hidden[rows], weight, bias), labels[rows], factor, job.rule, vocabulary
            )
            results.append(result)
            if by_hidden is not None:
                torch.mm(by_logits, weight, out=by_hidden[rows])
            if by_weight is not None:
                _add_product(by_weight, by_logits.T, hidden[rows])
            if by_bias is not None:
                by_bias += by_logits.sum(dim=0, dtype=torch.float32)
            del by_logits
    loss, correct = (torch.stack(column).sum() for column in zip(*results, strict=True))
    by_weight = by_weight if job.weight_gradient is None else None
    gradients = zip((by_hidden, by_weight, by_bias), (tokens, vocabulary, vocabulary), strict=True)
    return loss, correct, [g if g is None or len(g) == length else g[:length] for g, length in gradients]


class _ChunkedLoss(torch.autograd.Function):
    """With `expected`, the gradient that backward will roughly start from, the gradients are made in the forward
    sweep, which saves computing the logits twice. fp16 without it would underflow, so there backward sweeps again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        count: Tensor,
        expected: Tensor | None,
        job: _Job,
    ) -> tuple[Tensor, Tensor]:
        loss, correct, gradients = _sweep(
            hidden, weight, bias, labels, None if expected is None else expected / count, job
        )
        ctx.job, ctx.expected, ctx.hidden_dtype = job, expected, hidden.dtype
        ctx.gradients = None if expected is None else gradients
        ctx.save_for_backward(hidden, weight, bias, labels, count)
        ctx.mark_non_differentiable(correct)
        return loss / count, correct

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # they are scaled in place, so a second backward sweeps again
        if gradients is None:
            hidden, weight, bias, labels, count = ctx.saved_tensors
            *_, gradients = _sweep(hidden, weight, bias, labels, upstream / count, ctx.job)
        else:
            correction = upstream / ctx.expected
            gradients = [None if g is None else g.float().mul_(correction) for g in gradients]
        return *gradients, None, None, None, None


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    count: Tensor,
    rule: LogitRule,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The mean loss over `count` labels, and the right guesses, for `[tokens, width]` hidden states."""
    step = current_step.get() or StepContext()
    needs = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in (hidden, weight, bias))
    expected = None
    if any(needs) and step.expected_gradient is not None:
        expected = step.expected_gradient(count).to(count.device)
    elif any(needs) and dtype != torch.float16:
        expected = torch.ones_like(count)
    buffer = step.claim_gradient(weight) if needs[1] else None
    half = step.half_copy(weight)
    job = _Job(rule, dtype, step.compile, needs, buffer, half if half is not None and half.dtype == dtype else None)
    return _ChunkedLoss.apply(hidden, weight, bias, labels, count, expected, job)


def module_loss(
    hidden: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int, labels: Tensor, count: Tensor, rule: LogitRule
) -> tuple[Tensor, Tensor]:
    """The same through any head, such as one with an adapter. Each chunk is recomputed in backward."""

    def chunk_loss(rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = rule(head(rows).float())
        return F.cross_entropy(logits, targets, reduction="sum"), (logits.argmax(dim=1) == targets).sum()

    size = _chunk_size(len(hidden), vocabulary, hidden.device)
    chunks = zip(hidden.split(size), labels.split(size), strict=True)
    results = [checkpoint(chunk_loss, rows, targets, use_reentrant=False) for rows, targets in chunks]
    loss, correct = (torch.stack(column).sum() for column in zip(*results, strict=True))
    return loss / count, correct
