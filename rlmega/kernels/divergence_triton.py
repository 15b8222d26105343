"""The blocks of `linear_kl` in Triton. divergence.py defines the quantities.

Two large accumulators do not fit in the registers, so cuBLAS writes the teacher's logits, in fp32. The student's
product is a kernel whose epilogue reads them beside its own accumulators. No statistic comes from a rounded logit.

For the gradient, each tile leaves two matrices of half precision where its teacher's logits were:

    shares = exp(z - peak), for p
    inner = the gradient of the tile's own KL, but for a factor

The whole gradient is a multiple of one plus a multiple of the other, with two factors for each token and tile. `inner`
is a difference taken in fp32, so it keeps its precision when the two heads nearly agree.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rlmega.kernels.divergence_torch import SERIES_BELOW, Heads, LogitGradients, ToGradients
from rlmega.kernels.tiles_triton import LOG2E, Tiling, aligned, descriptors, position, product

_SERIES_BELOW = tl.constexpr(SERIES_BELOW)


@functools.cache
def _tiling(device: torch.device, dtype: torch.dtype) -> Tiling:
    """Fixed, so that nothing is tuned or compiled again when the token count changes."""
    if device.type != "cuda" or dtype == torch.float32:
        return Tiling(64, 64, 32, 4, 2)
    if torch.cuda.get_device_capability(device)[0] == 9:
        return Tiling(128, 128, 64, 4, 3)  # two programs fit a multiprocessor: one multiplies while the other sums
    return Tiling(64, 128, 32, 8, 3)  # fits the shared memory of any card with bf16


def kept_bytes(dtype: torch.dtype) -> float:
    """Scratch for each logit in `summarise_and_keep`, with its part of the tiles' summaries."""
    return 12.35 if dtype == torch.float32 else 4.16


def summarise(heads: Heads, reverse: bool, scale: float) -> Tensor:
    """[5, tokens]."""
    return _merged(_summarise_tiles(heads, _teacher_logits(heads), None, reverse, scale))


def summarise_and_keep(heads: Heads, reverse: bool, scale: float) -> tuple[Tensor, ToGradients]:
    """Also returns a function from the whole vocabulary's summary and the scales to the gradients.

    What is kept is fp16 even for bf16 heads: it is relative to its tile's peak, and needs digits more than range.
    """
    dtype = heads.hidden.dtype
    logits = _teacher_logits(heads)
    tokens, padded = logits.shape
    kept = logits.new_empty(tokens, 2 * padded) if dtype == torch.float32 else logits.view(torch.float16)
    parts = _summarise_tiles(heads, logits, kept, reverse, scale)

    def to_gradients(whole: Tensor, scales: Tensor) -> LogitGradients:
        gradients = kept.view(dtype)
        worst = parts.new_empty(tokens, dtype=torch.long)
        remainders = parts.new_empty(tokens)
        columns = parts.shape[2]
        with torch.cuda.device_of(kept):
            _kept_to_gradients[(tokens,)](
                kept,
                gradients,
                worst,
                remainders,
                parts,
                whole,
                scales,
                tokens,
                columns,
                scale,
                reverse,
                16,
                padded // columns,
                num_warps=4,
            )
        return LogitGradients(gradients[:, : len(heads.weight)], worst, remainders)

    return _merged(parts), to_gradients


def _teacher_logits(heads: Heads) -> Tensor:
    """fp32 [tokens, whole tiles of words], before the temperature. The columns past the last word hold garbage."""
    tile = _tiling(heads.hidden.device, heads.hidden.dtype)
    hidden = heads.teacher_hidden
    weight = heads.teacher_weight
    logits = hidden.new_empty(len(hidden), triton.cdiv(len(weight), tile.words) * tile.words, dtype=torch.float32)
    real = logits[:, : len(weight)]
    if hidden.is_cuda and hidden.dtype != torch.float32:
        torch.addmm(real, hidden, weight.T, beta=0, out_dtype=torch.float32, out=real)
    else:
        real.addmm_(hidden.float(), weight.float().T, beta=0)
    return logits


def _summarise_tiles(heads: Heads, teacher_logits: Tensor, kept: Tensor | None, reverse: bool, scale: float) -> Tensor:
    """[5, tokens, tiles]."""
    tile = _tiling(heads.hidden.device, heads.hidden.dtype)
    hidden = aligned(heads.hidden)
    tokens, width = hidden.shape
    words = len(heads.weight)
    columns = triton.cdiv(words, tile.words)
    parts = teacher_logits.new_empty(5, tokens, columns)
    half = [tile.tokens // 2, tile.words]
    with torch.cuda.device_of(hidden):
        _summarise[(triton.cdiv(tokens, tile.tokens) * columns,)](
            *descriptors(hidden, aligned(heads.weight), tile),
            TensorDescriptor.from_tensor(teacher_logits, half),
            None if kept is None else TensorDescriptor.from_tensor(kept, half),
            parts,
            tokens,
            words,
            width,
            1 if scale == 1 else scale,  # Triton takes the integer as a constant, and leaves its products out
            reverse,
            words % tile.words != 0,
            *tile[:3],
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return parts


def _merged(parts: Tensor) -> Tensor:
    _, tokens, columns = parts.shape
    summary = parts.new_empty(5, tokens)
    with torch.cuda.device_of(parts):
        _merge[(tokens,)](parts, summary, tokens, columns, 256)
    return summary


@triton.jit(do_not_specialize=["tokens", "words"])
def _summarise(
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    teacher_logits: tl.tensor_descriptor,
    kept: tl.tensor_descriptor,
    parts: tl.tensor,
    tokens: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    REVERSE: tl.constexpr,
    RAGGED: tl.constexpr,
    TOKENS: tl.constexpr,
    WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns = tl.cdiv(words, WORDS)
    row, tile = position(tl.cdiv(tokens, TOKENS), columns)
    logits = product(hidden, weight, row * TOKENS, tile * WORDS, width, TOKENS, WORDS, DEPTH)
    # The registers hold the teacher's logits for only half of the tokens at a time.
    halves = logits.reshape(2, TOKENS // 2, WORDS).permute(1, 2, 0).split()
    for half in tl.static_range(2):
        first = row * TOKENS + half * (TOKENS // 2)
        token = first + tl.arange(0, TOKENS // 2)
        student = halves[half]
        teacher = teacher_logits.load([first, tile * WORDS])
        # Adding nothing of the student's puts the teacher's in the accumulators' layout. Else Triton works in two.
        teacher += 0.0 * student
        if RAGGED:
            real = tl.arange(0, WORDS)[None, :] < words - tile * WORDS
            teacher = tl.where(real, teacher, -1e30)
            student = tl.where(real, student, -1e30)
        logits_p = student if REVERSE else teacher
        logits_q = teacher if REVERSE else student
        summary, shares, inner = _tile(logits_p, logits_q, scale, REVERSE)
        _store_summary(parts + token * columns + tile, tokens * columns, summary, token < tokens)
        if kept is not None:
            kept.store([first, 2 * tile * WORDS], shares.to(kept.dtype))
            kept.store([first, (2 * tile + 1) * WORDS], inner.to(kept.dtype))


@triton.jit
def _tile(
    logits_p: tl.tensor, logits_q: tl.tensor, scale: tl.tensor, REVERSE: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """A tile's summary, its shares and its inner gradient. The KL is summed before the masses are known."""
    peak_p = tl.max(logits_p, 1)
    peak_q = tl.max(logits_q, 1)
    below_p = logits_p - peak_p[:, None]
    below_q = logits_q - peak_q[:, None]
    to_bits = scale * LOG2E  # the hardware's exponential is base 2
    p = tl.exp2(below_p * to_bits)
    q = tl.exp2(below_q * to_bits)
    ratio = (below_p - below_q) * scale
    mass_q = tl.sum(q, 1)
    mass_p = tl.sum(p, 1)
    terms = tl.sum(_terms(p, q, ratio), 1)
    log_mass_p = tl.log2(mass_p) / LOG2E
    log_mass_q = tl.log2(mass_q) / LOG2E
    shift = log_mass_p - log_mass_q
    kl = tl.maximum((terms - _terms(mass_p, mass_q, shift)) / mass_p, 0.0)
    # Multiplied out, so that p * ratio is computed once, for this and for the terms.
    inner = p * ratio - p * (kl + shift)[:, None] if REVERSE else q - p * (mass_q / mass_p)[:, None]
    return (peak_p * scale, log_mass_p, peak_q * scale, log_mass_q, kl), p, inner


@triton.jit
def _terms(p: tl.tensor, q: tl.tensor, ratio: tl.tensor) -> tl.tensor:
    """p log(p / q) - p + q, given that logarithm."""
    weighted = p * ratio
    series = ratio * (1 / 2 - ratio * (1 / 6 - ratio * (1 / 24 - ratio * (1 / 120))))
    return tl.where(tl.abs(ratio) < _SERIES_BELOW, weighted * series, weighted + (q - p))


@triton.jit(do_not_specialize=["tokens", "columns"])
def _merge(parts: tl.tensor, summary: tl.tensor, tokens: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """One token's tiles."""
    token = tl.program_id(0)
    own = parts + token * columns
    stride = tokens * columns
    peak_p, log_mass_p = _normaliser(own, own + stride, columns, COLUMNS)
    peak_q, log_mass_q = _normaliser(own + 2 * stride, own + 3 * stride, columns, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        peaks_p, log_masses_p, peaks_q, log_masses_q, kls = _load_summary(own + column, stride, column < columns)
        log_p = peaks_p - peak_p + log_masses_p - log_mass_p
        log_q = peaks_q - peak_q + log_masses_q - log_mass_q
        p = tl.exp(log_p)
        total += p * kls + _terms(p, tl.exp(log_q), log_p - log_q)
    _store_summary(summary + token, tokens, (peak_p, log_mass_p, peak_q, log_mass_q, tl.sum(total)), token < tokens)


@triton.jit
def _normaliser(
    peaks: tl.tensor, log_masses: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One head's peak and log-mass, from those of its tiles."""
    highest = tl.full([COLUMNS], -1e30, tl.float32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        highest = tl.maximum(highest, tl.load(peaks + column, column < columns, -1e30))
    peak = tl.max(highest, 0)
    masses = tl.zeros([COLUMNS], tl.float32)
    for first in range(0, columns, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        real = column < columns
        masses += tl.exp(tl.load(peaks + column, real, -1e30) - peak + tl.load(log_masses + column, real, 0.0))
    return peak, tl.log2(tl.sum(masses)) / LOG2E


@triton.jit(do_not_specialize=["scales", "tokens", "columns"])
def _kept_to_gradients(
    kept: tl.tensor,
    gradients: tl.tensor,
    worst: tl.tensor,
    remainders: tl.tensor,
    parts: tl.tensor,
    whole: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    REVERSE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """One token's row. `gradients` is the memory of `kept`: they fill its first half, behind what is being read."""
    token = tl.program_id(0)
    row = token.to(tl.int64) * columns * (2 * WORDS)
    word = tl.arange(0, WORDS)[None, :]
    summary = _load_summary(whole + token, tokens, token < tokens)
    upstream = tl.load(scales + token) * scale
    most = tl.zeros([COLUMNS, WORDS], tl.float32)  # that rounding has taken, at each place of a step
    places = tl.zeros([COLUMNS, WORDS], tl.int32)
    for first in range(0, columns, COLUMNS):
        # With one axis: as a column of a matrix, Triton would load and work out a tile's factors for each word.
        tile = first + tl.arange(0, COLUMNS)
        tiles = _load_summary(parts + token * columns + tile, tokens * columns, tile < columns)
        of_shares, of_inner = _factors(tiles, summary, REVERSE)
        column = tile[:, None]
        real = column < columns
        shares = tl.load(kept + row + 2 * column * WORDS + word, real, 0.0).to(tl.float32)
        inner = tl.load(kept + row + (2 * column + 1) * WORDS + word, real, 0.0).to(tl.float32)
        result = (upstream * of_shares)[:, None] * shares + (upstream * of_inner)[:, None] * inner
        rounded = result.to(gradients.dtype.element_ty)
        lost = result - rounded.to(tl.float32)
        larger = real & (tl.abs(lost) > tl.abs(most))
        most = tl.where(larger, lost, most)
        places = tl.where(larger, column * WORDS + word, places)
        tl.debug_barrier()  # every thread has read these tiles
        tl.store(gradients + row + column * WORDS + word, rounded, real)
    place = tl.max(tl.where(tl.abs(most) == tl.max(tl.abs(most)), places, 0))
    tl.store(worst + token, place)
    tl.store(remainders + token, tl.sum(tl.where(places == place, most, 0.0)))


@triton.jit
def _factors(tiles: tl.tuple, whole: tl.tuple, REVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What tiles' shares and inner gradients are multiplied by."""
    peaks_p, log_masses_p, peaks_q, log_masses_q, kls = tiles
    peak_p, log_mass_p, peak_q, log_mass_q, kl = whole
    top_p = peaks_p - peak_p - log_mass_p  # the log-prob of a tile's likeliest word
    top_q = peaks_q - peak_q - log_mass_q
    shift = log_masses_p - log_masses_q
    if REVERSE:
        of_inner = tl.exp(top_p)
        of_shares = of_inner * (top_p - top_q + shift + kls - kl)
    else:
        of_inner = tl.exp(top_q)
        of_shares = tl.exp(top_q - shift) - tl.exp(top_p)
    return of_shares, of_inner


@triton.jit
def _load_summary(place: tl.tensor, stride: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, ...]:
    """What is not real reads as a slice of no words."""
    return (
        tl.load(place, real, -1e30),
        tl.load(place + stride, real, 0.0),
        tl.load(place + 2 * stride, real, -1e30),
        tl.load(place + 3 * stride, real, 0.0),
        tl.load(place + 4 * stride, real, 0.0),
    )


@triton.jit
def _store_summary(place: tl.tensor, stride: tl.tensor, summary: tl.tuple, real: tl.tensor) -> None:
    peak_p, log_mass_p, peak_q, log_mass_q, kl = summary
    tl.store(place, peak_p, real)
    tl.store(place + stride, log_mass_p, real)
    tl.store(place + 2 * stride, peak_q, real)
    tl.store(place + 3 * stride, log_mass_q, real)
    tl.store(place + 4 * stride, kl, real)
