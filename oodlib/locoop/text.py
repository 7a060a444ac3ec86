"""CLIP's text encoder for prompts with a shared, trainable prefix.

Attention is causal, so the activations of the start token and the context are the same for every
class and are computed once. Padding is skipped: the class-specific suffixes are packed into rows,
with a block-diagonal attention mask.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from oodlib._core.devices import FrozenLinear
from oodlib._core.validation import check_range
from oodlib.data.classes import check_names

_ROW_WIDTHS = range(16, 25)
_ROWS_PER_CHUNK = 512


class PromptedText(nn.Module):
    """Encode ``"{context} {name}."`` for each class, with a trainable context.

    Calling the module returns (classes, dimensions) unit text features, equal to open_clip's.

    Args:
        clip: An open_clip model. It is neither modified nor trained.
        tokenizer: The model's tokenizer.
        class_names: The name of each class.
        context: The initial context: text, a number of random vectors, or (context length, width)
            learned vectors.
        ending: The text that follows the class name.
        seed: Seeds a random context; by default torch's global generator is used.
        backward: The dtype of the backward pass's matrix products. ``torch.bfloat16`` is faster
            on hardware that supports it, and does not change the features.

    Attributes:
        context: The only parameter, (context length, width).
        recomputes: Whether gradient checkpointing is used to save memory, as it is with thousands
            of classes.

    Raises:
        ValueError: A class name is invalid, ``context`` has an invalid size, or a prompt exceeds
            CLIP's context length.
    """

    suffixes: Tensor
    mask: Tensor
    end_indices: Tensor
    class_order: Tensor
    start_embedding: Tensor
    prefix_positions: Tensor

    def __init__(
        self,
        clip: Any,
        tokenizer: Any,
        class_names: Sequence[str],
        context: Any = "a photo of a",
        *,
        ending: str = ".",
        seed: int | None = None,
        backward: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_names(class_names)
        embeddings = clip.token_embedding.weight.detach()
        positions = clip.positional_embedding.detach()
        self.context = nn.Parameter(_init_context(context, embeddings, tokenizer, seed))
        prefix_length = 1 + len(self.context)

        suffixes = [[*tokenizer.encode(n + ending), tokenizer.eot_token_id] for n in class_names]
        for name, suffix in zip(class_names, suffixes, strict=True):
            if suffix.count(tokenizer.eot_token_id) > 1:
                raise ValueError(f"class_names must not contain CLIP's end token, got {name!r}")
            if prefix_length + len(suffix) > len(positions):
                raise ValueError(
                    f"the prompt for {name!r} has {prefix_length + len(suffix)} tokens, but CLIP's "
                    f"limit is {len(positions)}; shorten context or this entry of class_names"
                )
        tokens, labels, offsets = _pack_suffixes(suffixes).to(embeddings.device)
        is_end = tokens == tokenizer.eot_token_id
        suffix_mask = (labels[:, :, None] == labels[:, None]).tril()
        # Precomputed, because nonzero() in every step would synchronise with the GPU.
        end_indices = [chunk.flatten().nonzero()[:, 0] for chunk in is_end.split(_ROWS_PER_CHUNK)]
        self._classes_per_chunk = [len(chunk) for chunk in end_indices]
        self.recomputes = len(end_indices) > 1
        constants = {
            "start_embedding": embeddings[tokenizer.sot_token_id, None],
            "prefix_positions": positions[:prefix_length],
            "suffixes": embeddings[tokens] + positions[prefix_length + offsets],
            "mask": functional.pad(suffix_mask, (prefix_length, 0), value=True)[:, None],
            "end_indices": torch.cat(end_indices),
            "class_order": labels[is_end].argsort(),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)
        self.blocks = nn.ModuleList(_Block(b, backward) for b in clip.transformer.resblocks)
        self.projection = _fold_layer_norm(clip.ln_final, clip.text_projection.T, 0, backward)

    def forward(self) -> Tensor:
        """Return the (classes, dimensions) unit text features."""
        prefix = torch.cat([self.start_embedding, self.context]) + self.prefix_positions
        chunks = [tensor.split(_ROWS_PER_CHUNK) for tensor in (self.suffixes, self.mask)]
        features = [
            checkpoint(self._encode_chunk, prefix, *chunk, use_reentrant=False)
            if self.recomputes
            else self._encode_chunk(prefix, *chunk)
            for chunk in zip(*chunks, self.end_indices.split(self._classes_per_chunk), strict=True)
        ]
        return functional.normalize(torch.cat(features)[self.class_order], dim=1)

    def _encode_chunk(self, prefix: Tensor, suffixes: Tensor, mask: Tensor, ends: Tensor) -> Tensor:
        """Return the projected features of the end tokens, whose flat indices are ``ends``."""
        x = torch.cat([prefix, suffixes.flatten(0, 1)])
        for block in self.blocks[:-1]:
            x = block(x, mask, slice(None))
        # Only the end tokens are read, so the last block skips the MLP of all other tokens.
        return self.projection(self.blocks[-1](x, mask, len(prefix) + ends))


def compute_prefix_attention(qkv: Tensor, mask: Tensor, head_count: int) -> Tensor:
    """Return the causal attention of one prefix followed by rows of packed suffixes."""
    row_count, _, width, key_count = mask.shape
    qkv = qkv.unflatten(1, (3, head_count, -1))
    prefix, packed = qkv.split([key_count - width, row_count * width])
    query, key, value = (part.transpose(0, 1)[None] for part in prefix.unbind(1))
    prefix_output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)

    packed = packed.unflatten(0, (row_count, width))
    query, suffix_key, suffix_value = (part.transpose(1, 2) for part in packed.unbind(2))
    key = torch.cat([key.expand(row_count, -1, -1, -1), suffix_key], dim=2)
    value = torch.cat([value.expand(row_count, -1, -1, -1), suffix_value], dim=2)
    suffix_output = functional.scaled_dot_product_attention(query, key, value, mask)
    return torch.cat([x.transpose(1, 2).flatten(0, 1) for x in (prefix_output, suffix_output)])


class _Block(nn.Module):
    """A frozen open_clip transformer block, with constant scalings folded into its weights."""

    def __init__(self, block: Any, backward: torch.dtype) -> None:
        super().__init__()
        attn, (fc1, activation, fc2) = block.attn, block.mlp
        self.head_count = attn.num_heads
        # QuickGELU(x) = SiLU(1.702 x) / 1.702, and SiLU takes one pass over memory, not three.
        is_quick_gelu = type(activation).__name__ == "QuickGELU"
        gain = 1.702 if is_quick_gelu else 1
        self.activation: nn.Module = nn.SiLU() if is_quick_gelu else activation
        self.qkv = _fold_layer_norm(block.ln_1, attn.in_proj_weight, attn.in_proj_bias, backward)
        self.out_proj = FrozenLinear(attn.out_proj.weight, attn.out_proj.bias, backward)
        self.fc1 = _fold_layer_norm(block.ln_2, gain * fc1.weight, gain * fc1.bias, backward)
        self.fc2 = FrozenLinear(fc2.weight / gain, fc2.bias, backward)

    def forward(self, x: Tensor, mask: Tensor, output_indices: Tensor | slice) -> Tensor:
        attended = compute_prefix_attention(self.qkv(x), mask, self.head_count).flatten(1)
        x = x[output_indices] + self.out_proj(attended[output_indices])
        return x + self.fc2(self.activation(self.fc1(x)))


def _fold_layer_norm(norm: Any, weight: Tensor, bias: Any, backward: torch.dtype) -> nn.Module:
    """Return ``norm`` and then a linear layer, which absorbs the norm's affine parameters."""
    return nn.Sequential(
        nn.LayerNorm(norm.normalized_shape, norm.eps, elementwise_affine=False),
        FrozenLinear(weight * norm.weight, weight @ norm.bias + bias, backward),
    )


def _init_context(context: Any, embeddings: Tensor, tokenizer: Any, seed: int | None) -> Tensor:
    """Return the initial (context length, width) vectors from text, a count or an array."""
    width = embeddings.shape[1]
    if isinstance(context, str):
        return embeddings[tokenizer.encode(context)]
    if isinstance(context, int):
        check_range("context", context, 1)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        return (0.02 * torch.randn(context, width, generator=generator)).to(embeddings)
    vectors = torch.asarray(context, copy=True, requires_grad=False).to(embeddings)
    if vectors.shape[1:] != (width,):
        raise ValueError(f"context must be (length, {width}), got {tuple(vectors.shape)}")
    return vectors


def _pack_suffixes(suffixes: Sequence[Sequence[int]]) -> Tensor:
    """Return (3, rows, width): each slot's token, label (-1 if padding) and index in its suffix."""
    lengths = [len(suffix) for suffix in suffixes]
    widths = {max(width, *lengths) for width in _ROW_WIDTHS}
    layouts = {width: _fill_rows(lengths, width) for width in sorted(widths)}
    width = min(layouts, key=lambda width: width * len(layouts[width]))
    rows = [
        [(token, label, offset) for label in row for offset, token in enumerate(suffixes[label])]
        for row in layouts[width]
    ]
    return torch.tensor([row + [(0, -1, 0)] * (width - len(row)) for row in rows]).permute(2, 0, 1)


def _fill_rows(lengths: Sequence[int], width: int) -> list[list[int]]:
    """Return the indices of ``lengths`` in each row of size ``width``, by greedy bin packing."""
    pending, min_length = defaultdict(list), min(lengths)
    for index, length in enumerate(lengths):
        pending[length].append(index)
    rows: list[list[int]] = []
    while any(pending.values()):
        rows.append([])
        capacity = width
        while candidates := [n for n in pending if pending[n] and n <= capacity]:
            # Prefer the longest suffix that leaves either no slots or at least min_length.
            length = max((not 0 < capacity - n < min_length, n) for n in candidates)[1]
            rows[-1].append(pending[length].pop())
            capacity -= length
    return rows
