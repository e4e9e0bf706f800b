"""Which of an MoE's transfers are hidden. That depends on the rows of each batch, so it is seen and not planned."""

from collections.abc import Callable

from torch import Tensor


class Link:
    """One group's transfers in one pass through a layer, forward and backward. They finish in the order of starting."""

    def __init__(self, blocks: bool = False) -> None:
        self.blocks = blocks  # whether starting a transfer waits for those before it
        self._started = self._finished = 0
        self._hidden: set[int] = set()

    def start(self) -> Callable[[], bool]:
        """Call the result at the wait. It tells whether any work ran while the transfer was in flight."""
        number = self._started
        self._started += 1
        if self.blocks:
            self._finished = number

        def finish() -> bool:
            self._finished = max(self._finished, number + 1)
            return number in self._hidden

        return finish

    def computed(self, rows: Tensor) -> Tensor:
        """These rows have just been computed. The way back from them is work too."""
        if rows.numel():
            self._work()
            if rows.requires_grad:
                rows.register_hook(self._work)
        return rows

    def _work(self, grad: Tensor | None = None) -> None:
        self._hidden.update(range(self._finished, self._started))
