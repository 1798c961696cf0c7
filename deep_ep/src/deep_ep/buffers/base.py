"""What every buffer has: windows, and an end."""

import contextlib

from deep_ep._common.checks import require
from deep_ep._common.groups import Runtime


class BufferBase:
    """Garbage collection frees a buffer, once its handles have gone too. So does `destroy`."""

    def __init__(self, explicitly_destroy: bool = False) -> None:
        self.explicitly_destroy = explicitly_destroy
        self.runtime: tuple[Runtime, ...] | None = ()
        """Opaque, and None after `destroy`."""

    @property
    def main_context(self) -> object:
        """Opaque, and None after `destroy`."""
        return self.runtime

    def _let_go(self) -> None:
        """Drops the buffer's own tensors of its storage, which would keep the memory."""

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees the buffer's memory. Repeatable."""
        require(self.explicitly_destroy, "destroy needs a buffer made with explicitly_destroy=True")
        runtime, self.runtime = self.runtime, None
        self._let_go()
        with contextlib.ExitStack() as stack:
            for groups in runtime or ():
                stack.callback(groups.close)

    def print_memory_usage(self) -> None:
        """Prints the windows and the storage that this rank has allocated so far."""
        made = [group for groups in self.runtime or () for group in groups.made]
        total = sum(group.window_bytes for group in made)
        print(f"{type(self).__name__}: {total / 2**20:.0f} MiB of windows")
        for group in made:
            print(f"  {group.window_bytes / 2**20:.0f} MiB for {group}")
        for storage in (storage for groups in self.runtime or () for storage in groups.storages):
            print(f"  and {storage.nbytes / 2**20:.0f} MiB of storage")
