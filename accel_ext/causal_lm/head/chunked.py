"""Cross-entropy over the output projection, a chunk of tokens at a time, so that the logits never exist whole."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from accel_ext._private import torch_dynamo
from accel_ext.check.sample import IGNORED
from accel_ext.optim.buffers.gradients import Compile, compiled
from accel_ext.optim.buffers.products import add_product
from accel_ext.step.context import AddProduct, StepContext, current_step

# Logits per chunk. A GPU wants large products, and this keeps an fp32 chunk under 1 GiB; a CPU wants its cache.
_CHUNK_LOGITS = {"cpu": 1 << 23, "gpu": 15 << 24}
_TINY_LOGITS = 1 << 18  # up to here a chunk costs more in calls than it saves in memory
_VOCABULARY_ALIGNMENT = 64

STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # of a prediction, by TRL's names
planned_device: ContextVar[str | None] = ContextVar("planned_device", default=None)  # set by a memory plan


class LogitRule(NamedTuple):
    """What a model family does to its logits: `softcap * tanh(logits * multiplier / softcap)`."""

    multiplier: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.multiplier != 1:
            logits = logits * self.multiplier
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


class Head(NamedTuple):
    """A model's output projection. `weight` is `None` unless it is a plain linear layer; `forward` serves any."""

    weight: Tensor | None
    bias: Tensor | None
    forward: Callable[[Tensor], Tensor]
    vocabulary: int
    rule: LogitRule
    dtype: torch.dtype  # of its product
    rows_vary: bool  # from batch to batch, so that a kernel should be compiled for any number
    counts: Tensor | None = None  # how many labels each row stands for in `mean_loss`, if not one


def _chunk_size(tokens: int, vocabulary: int, device: torch.device, enough_rows: int = 1) -> int:
    """Return the rows in a chunk.

    Chunks are equal, so that one compiled kernel serves them all. A chunk of `enough_rows` is not split further just to
    lower its share.
    """
    kind = "cpu" if (planned_device.get() or device.type) == "cpu" else "gpu"
    most = max(8, _CHUNK_LOGITS[kind] // vocabulary // 8 * 8)
    for_its_share = min(2 if tokens * vocabulary <= _TINY_LOGITS else 4, -(-tokens // enough_rows))
    fewest = max(for_its_share, -(-tokens // most), 1)
    for count in range(fewest, 2 * fewest):
        if tokens % (count * 8) == 0:
            return tokens // count
    return -(-tokens // fewest)


def _total(values: Tensor, counts: Tensor | None) -> Tensor:
    return values.sum() if counts is None else (values * counts).sum()


def _with_entropy(correct: Tensor, terms: Tensor, counted: Tensor, counts: Tensor | None) -> Tensor:
    """Pair the right guesses with the summed entropy. `terms` are each probability times its logarithm."""
    return torch.stack([correct.float(), -_total(torch.where(counted, terms.sum(dim=1), 0.0), counts)])


def softmax_chunk(
    logits: Tensor,
    labels: Tensor,
    factor: Tensor | None,
    rule: LogitRule,
    vocabulary: int,
    entropy: bool = False,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The summed loss, the number of right guesses, and `factor` times the loss's gradient by the logits.

    With `entropy`, the second result is a pair: the right guesses, and the summed entropy of the predictions. The
    logits may then be overwritten. Each row is counted `counts` times.
    """
    counted = labels != IGNORED
    targets = torch.where(counted, labels, 0).unsqueeze(1)
    scores = capped = rule(logits.float())
    columns = torch.arange(logits.shape[1], device=logits.device)
    if logits.shape[1] != vocabulary:
        scores = scores.masked_fill(columns >= vocabulary, float("-inf"))
    correct = _total(scores.max(dim=1).indices == labels, counts)
    log_probabilities = scores.log_softmax(dim=1)
    loss = -_total(torch.where(counted, log_probabilities.gather(1, targets).squeeze(1), 0.0), counts)
    is_compiling = torch.compiler.is_compiling()
    if entropy:  # uncompiled, a new tensor of this size costs more than the arithmetic, so the scores make way
        spare = None if is_compiling or rule.softcap is not None else scores
        probabilities = log_probabilities.exp() if spare is None else torch.exp(log_probabilities, out=spare)
        terms = log_probabilities * probabilities if is_compiling else log_probabilities.mul_(probabilities)
        correct = _with_entropy(correct, terms[:, :vocabulary], counted, counts)
    elif factor is not None:
        probabilities = log_probabilities.exp() if is_compiling else log_probabilities.exp_()
    if factor is None:
        return loss, correct, None
    if is_compiling:  # a scatter would split the fused kernel
        gradient = probabilities - (columns == targets).float()
    else:
        gradient = probabilities.scatter_add_(1, targets, torch.full_like(targets, -1, dtype=torch.float32))
    if rule.softcap is not None:
        gradient.mul_(1 - (capped / rule.softcap).square())
    gradient.mul_(((counted if counts is None else counts) * (factor * rule.multiplier)).unsqueeze(1))
    return loss, correct, gradient.to(logits.dtype)


def logprob_chunk(logits: Tensor, labels: Tensor, rule: LogitRule, vocabulary: int, describes: bool) -> Tensor:
    """Return a row of the labels' log-probabilities. With `describes`, a row for each of `STATISTICS` follows."""
    scores = rule(logits[:, :vocabulary].float())
    if not describes:
        return -F.cross_entropy(scores, labels, reduction="none")[None]
    is_top1, mean = scores.max(dim=1).indices == labels, scores.mean(dim=1)
    log_probabilities = scores.log_softmax(dim=1)
    of_labels, probabilities = -F.nll_loss(log_probabilities, labels, reduction="none"), log_probabilities.exp()
    entropy = -torch.linalg.vecdot(probabilities, log_probabilities)
    log_sum_of_squares = 2 * torch.linalg.vector_norm(probabilities, dim=1).log()
    return torch.stack([of_labels, entropy, log_sum_of_squares, mean, is_top1.float()]).masked_fill(
        labels == IGNORED, 0
    )


class _Job(NamedTuple):
    rule: LogitRule
    dtype: torch.dtype
    rows_vary: bool
    compile: Compile
    needs: tuple[bool, ...]  # gradients of the hidden states, the weight and the bias
    add_to_buffer: AddProduct | None  # the step's own buffer, which saves a vocabulary x width tensor
    entropy: bool = False
    counts: Tensor | None = None


def _padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, rows), value=value) if rows else tensor


def _operands(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, job: _Job
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, int]:
    """Cast, and padded to whole chunks. The last result is the size of a chunk."""
    vocabulary, tokens = len(weight), len(hidden)
    # Half products run at full rate only on aligned sizes, and GPT-2's 50,257 is odd.
    extra = -vocabulary % _VOCABULARY_ALIGNMENT if job.dtype.itemsize == 2 and vocabulary % 8 else 0
    # Each chunk reads the weight twice and rewrites its gradient, which costs more than logits smaller than the weight.
    size = _chunk_size(tokens, vocabulary + extra, hidden.device, weight.shape[1])
    size = max(size, 2) if job.rows_vary else size  # a compiler treats 1 as a size of its own
    return (
        _padded(hidden.to(job.dtype), -tokens % size),
        _padded(weight.to(job.dtype), extra),
        None if bias is None else _padded(bias.to(job.dtype), extra),
        _padded(labels, -tokens % size, IGNORED),
        size,
    )


def _run(kernel: Callable[..., Any], job: _Job, *args: Any) -> Any:
    if job.rows_vary and job.compile is not None:
        torch_dynamo.mark_rows_dynamic(*(x for x in args if isinstance(x, Tensor) and x.ndim))
    return compiled(kernel, job.compile)(*args)


def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, factor: Tensor | None, job: _Job
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Compute the summed loss, the right guesses and the gradients, chunk by chunk.

    `factor` multiplies the gradient of each token's loss. It is one number, or one for each token.
    """
    vocabulary, tokens = len(weight), len(hidden)
    hidden, weight, bias, labels, size = _operands(hidden, weight, bias, labels, job)
    factors = _padded(factor, len(hidden) - tokens) if factor is not None and factor.ndim else None
    counts = None if job.counts is None else _padded(job.counts, len(hidden) - tokens)
    needs = job.needs if factor is not None else (False, False, False)
    by_hidden = torch.empty_like(hidden) if needs[0] else None
    by_weight, add = None, job.add_to_buffer if needs[1] else None
    if add is None and needs[1]:
        by_weight = weight.new_zeros(vocabulary, weight.shape[1], dtype=torch.float32)
        add = functools.partial(add_product, by_weight)
    by_bias = torch.zeros_like(bias, dtype=torch.float32) if needs[2] and bias is not None else None
    results = []
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits, here = F.linear(hidden[rows], weight, bias), factor if factors is None else factors[rows].clone()
            # Copies, because Dynamo would compile anew for each offset of a slice into a tensor of another size.
            targets = labels[rows].clone() if job.rows_vary else labels[rows]
            options = job.rule, vocabulary, job.entropy, None if counts is None else counts[rows].clone()
            *result, by_logits = _run(softmax_chunk, job, logits, targets, here, *options)
            del logits
            results.append(result)
            if by_hidden is not None:
                torch.mm(by_logits, weight, out=by_hidden[rows])
            if add is not None:
                add(by_logits.T[:vocabulary], hidden[rows])
            if by_bias is not None:
                by_bias += by_logits.sum(dim=0, dtype=torch.float32)
            del by_logits
    loss, correct = (torch.stack(column).sum(dim=0) for column in zip(*results, strict=True))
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
        ctx.job, ctx.expected = job, expected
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


class _ChunkedLogprobs(torch.autograd.Function):
    """Each token's gradient is known only in backward, so that computes the logits a second time."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, job: _Job, describes: bool
    ) -> Tensor:
        ctx.job, vocabulary, tokens = job, len(weight), len(hidden)
        ctx.save_for_backward(hidden, weight, bias, labels)
        hidden, weight, bias, labels, size = _operands(hidden, weight, bias, labels, job)
        with torch.autocast(hidden.device.type, enabled=False):
            chunks = zip(hidden.split(size), labels.split(size), strict=True)
            results = [
                _run(logprob_chunk, job, F.linear(x, weight, bias), y.clone(), job.rule, vocabulary, describes)
                for x, y in chunks
            ]
        return torch.cat(results, dim=1)[:, :tokens].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        return *_sweep(hidden, weight, bias, labels, -upstream[0], ctx.job)[2], None, None, None


def _job(step: StepContext, hidden: Tensor, head: Head, in_forward: bool) -> _Job:
    assert head.weight is not None
    needs = tuple(
        x is not None and x.requires_grad and torch.is_grad_enabled() for x in (hidden, head.weight, head.bias)
    )
    add = step.product_adder(head.weight, in_forward) if needs[1] else None
    return _Job(head.rule, head.dtype, head.rows_vary, step.compile, needs, add)


def _recomputed(function: Callable[..., Any], hidden: Tensor, head: Head, *columns: Tensor) -> list[Any]:
    """Call `function(logits, *columns)` on each chunk, through any head. Backward repeats it."""

    def of_chunk(rows: Tensor, *values: Tensor) -> Any:
        return function(head.rule(head.forward(rows).float()), *values)

    size = _chunk_size(len(hidden), head.vocabulary, hidden.device)
    chunks = zip(*(tensor.split(size) for tensor in (hidden, *columns)), strict=True)
    return [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]


def mean_loss(
    hidden: Tensor, head: Head, labels: Tensor, count: Tensor, entropy: bool = False
) -> tuple[Tensor, Tensor]:
    """The mean loss over `count` labels, and the right guesses, for `[tokens, width]` hidden states.

    With `entropy`, the second result is a pair, as in `softmax_chunk`.
    """

    def of_chunk(logits: Tensor, targets: Tensor, counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        correct = _total(logits.argmax(dim=1) == targets, counts)
        if entropy:
            terms = -torch.special.entr(logits.detach().softmax(dim=1))
            correct = _with_entropy(correct, terms, targets != IGNORED, counts)
        if counts is None:
            return F.cross_entropy(logits, targets, reduction="sum"), correct
        return _total(F.cross_entropy(logits, targets, reduction="none"), counts), correct

    if head.weight is None:
        results = _recomputed(of_chunk, hidden, head, labels, *([] if head.counts is None else [head.counts]))
        loss, correct = (torch.stack(column).sum(dim=0) for column in zip(*results, strict=True))
        return loss / count, correct
    step = current_step.get() or StepContext()
    job, expected = _job(step, hidden, head, in_forward=True)._replace(entropy=entropy, counts=head.counts), None
    if any(job.needs) and step.expected_gradient is not None:
        expected = step.expected_gradient(count).to(count.device)
    elif any(job.needs) and head.dtype != torch.float16:
        expected = torch.ones_like(count)
    return _ChunkedLoss.apply(hidden, head.weight, head.bias, labels, count, expected, job)


def logprobs(hidden: Tensor, head: Head, labels: Tensor, describes: bool = False) -> list[Tensor]:
    """Return the log-probability of each label, and 0 where it is ignored.

    With `describes`, which needs a plain linear head, the `STATISTICS` follow. They have no gradient.
    """
    if head.weight is None:
        return [-torch.cat(_recomputed(functools.partial(F.cross_entropy, reduction="none"), hidden, head, labels))]
    job = _job(current_step.get() or StepContext(), hidden, head, in_forward=False)
    rows = _ChunkedLogprobs.apply(hidden, head.weight, head.bias, labels, job, describes)
    return [rows[0], *rows[1:].detach()]
