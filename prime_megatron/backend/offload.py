"""Takes idle tensors off the device, by shrinking their storage: every view of them stays valid for their return."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Offloadable:
    """Tensors that leave and return together. Without `keep`, they come back with arbitrary contents."""

    def __init__(self, tensors: Iterable[Tensor], keep: bool = True, frozen: bool = False) -> None:
        """`frozen` tensors never change, so they are copied out once."""
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in storages.values()]
        self._keep, self._frozen = keep, frozen
        self._copies: list[torch.UntypedStorage] = []
        self.resident = True

    def release(self) -> None:
        if not self.resident:
            return
        if self._keep and not (self._frozen and self._copies):
            self._copies = self._copies or [
                torch.empty(size, dtype=torch.uint8, pin_memory=storage.is_cuda).untyped_storage()
                for storage, size in self._storages
            ]
            for (storage, _), copy in zip(self._storages, self._copies, strict=True):
                copy.copy_(storage)
        for storage, _ in self._storages:
            storage.resize_(0)
        self.resident = False

    def restore(self) -> None:
        if self.resident:
            return
        for index, (storage, size) in enumerate(self._storages):
            storage.resize_(size)
            if self._keep:
                storage.copy_(self._copies[index], non_blocking=True)
        self.resident = True
