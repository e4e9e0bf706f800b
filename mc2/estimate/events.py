"""What a rank issues to its device, in order."""

from typing import NamedTuple


class Matmul(NamedTuple):
    batch: int
    m: int
    k: int
    n: int
    item_size: int


class Kernel(NamedTuple):
    """Any other kernel. Its time is that of reading and writing its tensors."""

    bytes: int
    is_copy: bool  # it only moves or sums what a transfer sends or brings


class Transfer(NamedTuple):
    collective: str  # whose rates apply: gather, scatter or all_to_all
    bytes: float  # that this rank receives from its peers, or sends to them if that is more
    communicator: str


class Wait(NamedTuple):
    transfer: int  # its place among the events


class Operator(NamedTuple):
    """One of the vendor's fused operators."""

    matmul: Matmul
    transfer: Transfer


Event = Matmul | Kernel | Transfer | Wait | Operator

issued: list[Event] = []
"""By the rank that this process plays. Like the device's own queue, there is one for the process."""
