"""Checks that the pages and checkpoints which a step has made ready to commit hold no NaN or infinity.

One token that overflows spoils the tokens before it in its chunk too: attention gives its value the weight
zero, and zero times infinity is NaN. Once cached, those pages would spoil every prompt with that prefix.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kvtier.actors.model.interface import CheckpointAccess
from kvtier.actors.model.step import Step, ranges

_NUMBERS_AT_ONCE = 1 << 23  # which bounds the copy that is made of the pages


class FiniteCheck:
    """Reads each page once, in the step that fills it, so most decode steps have nothing to check."""

    def __init__(
        self, views: list[Tensor], checkpoints: CheckpointAccess | None, page_size: int, device: torch.device
    ) -> None:
        """`views` are the pool's `page_views`."""
        self._views = views
        self._checkpoints, self._page_size, self._device = checkpoints, page_size, device

    def failures(self, step: Step) -> Tensor | None:
        """Return for each chunk whether this rank's share of it is not finite. It waits for no device.

        Return None, on every rank alike, if the step has filled no page and taken no checkpoint.
        """
        ends, first_pages = step.starts + step.counts, step.starts // self._page_size
        filled = ends // self._page_size - first_pages
        if not filled.any():  # a checkpoint too lies at the end of a page
            return None
        # Zero times a finite number is zero, and times any other is NaN. So a sum stays zero or becomes NaN.
        sums = torch.zeros(len(ends), dtype=torch.float32, device=self._device)
        pages = step.pages[ranges(step.page_starts + first_pages, filled)]
        pages_and_chunks = np.stack([pages, np.repeat(np.arange(len(ends)), filled)])
        indices = torch.from_numpy(pages_and_chunks).to(self._device, non_blocking=True)
        for view in self._views:
            for some_pages, chunks in indices.split(max(1, _NUMBERS_AT_ONCE // view[0].numel()), 1):
                zeros = _zeroed(view.index_select(0, some_pages))
                sums.index_add_(0, chunks, zeros.flatten(1).sum(1).float())
        for chunk, state in enumerate(step.states):
            if self._checkpoints and len(state.keep_in):
                for tensor in self._checkpoints.read_state(state.keep_in, int(ends[chunk])):
                    sums[chunk] += _zeroed(tensor).sum()
        return sums.isnan()


def _zeroed(copy: Tensor) -> Tensor:
    """Multiply by zero, in place. 8-bit values are widened first, since torch has no arithmetic on them."""
    return (copy if copy.itemsize > 1 else copy.to(torch.bfloat16)).mul_(0)
