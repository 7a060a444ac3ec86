"""OCO's network: slot attention, a linear classifier shared by the slots, and a decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

_ITERATION_COUNT = 3


@dataclass(frozen=True)
class Sizes:
    """The dimensions of a :class:`SlotModel`. The defaults are the paper's."""

    patches: int
    token_width: int
    classes: int
    slots: int = 6
    slot_width: int = 256
    decoder_width: int = 2048


class SlotAttention(nn.Module):
    """Slot attention (Locatello et al., 2020): pools patch tokens into competing slots."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.LayerNorm(token_width),
            nn.Linear(token_width, token_width),
            nn.ReLU(inplace=True),
            nn.Linear(token_width, width),
            nn.LayerNorm(width),
        )
        bound = (3 / width) ** 0.5
        self.mean, self.log_spread = (
            nn.Parameter(torch.empty(width).uniform_(-bound, bound)) for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.gru = nn.GRUCell(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, width),
            nn.Dropout(0.1),
        )
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots initialised from ``noise``, and their attention over ``tokens``."""
        inputs = self.embed(tokens)
        slots = self.mean + self.log_spread.exp() * noise
        for _ in range(_ITERATION_COUNT):
            # The key and value projections are linear, so apply them to 6 slots, not 256 tokens.
            queries = self.query(self.norm(slots)) @ self.key.weight
            similarity = (queries @ inputs.mT).float() / slots.shape[2] ** 0.5
            attention = similarity.softmax(dim=1) + 1e-8  # across slots
            updates = self.value((attention / attention.sum(dim=2, keepdim=True)) @ inputs)
            slots = self.gru(updates.flatten(0, 1).float(), slots.flatten(0, 1)).view_as(slots)
            slots = slots + self.mlp(slots)
        return self.out(slots), attention


class Decoder(nn.Module):
    """An MLP that reconstructs each patch token from the slots and a position embedding."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width = sizes.decoder_width
        self.position = nn.Parameter(0.02 * torch.randn(sizes.patches, sizes.slot_width))
        self.first = nn.Linear(sizes.slot_width, width)
        self.hidden = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
        )
        self.mask, self.token = nn.Linear(width, 1), nn.Linear(width, sizes.token_width)

    def forward(self, slots: Tensor, positions: Tensor) -> Tensor:
        """Return the tokens at ``positions``: the slots' reconstructions, mixed by alpha masks."""
        # The first and last layers are linear: add after the first, and mix before the last.
        embeddings = functional.linear(self.position, self.first.weight)
        embeddings = functional.embedding(positions, embeddings)
        hidden = self.hidden(embeddings[:, :, None] + self.first(slots)[:, None])
        alpha = self.mask(hidden).softmax(dim=2)
        return self.token((alpha * hidden).sum(dim=2))


class SlotModel(nn.Module):
    """OCO's trainable modules: slot attention, a decoder and a linear classifier.

    Create one with :func:`new_model`.

    Args:
        sizes: The dimensions of the modules.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.attention = SlotAttention(sizes.token_width, sizes.slot_width)
        self.decoder = Decoder(sizes)
        self.head = nn.Linear(sizes.slot_width, sizes.classes)
        self.slot_weights = nn.Parameter(torch.ones(sizes.slots))

    def logits(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of each slot and of the image.

        Args:
            slots: (images, slots, slot_width).

        Returns:
            The slots' logits, (images, slots, classes), and their weighted sum, (images, classes).
        """
        slot_logits = self.head(slots).float()
        return slot_logits, (self.slot_weights[:, None] * slot_logits).sum(dim=1)
