"""The part of a group that passes tensors between two ranks."""

from torch import Tensor

from tokenyard._calls.sizes import GroupSizes
from tokenyard._runtime.checks import budget, natural, source, target, uncompiled


class Messenger(GroupSizes):
    """These calls are not collective, and carry a tensor's bytes, without a gradient."""

    def _message(self, name: str, partner: int, tensor: Tensor) -> tuple[int, int, int]:
        return natural(name, partner, self.ranks - 1), tensor.data_ptr(), tensor.nbytes

    @uncompiled
    def send(self, tensor: Tensor, to: int, *, sms: int | None = None) -> None:
        """Sends a tensor to a partner, who gets its messages in the order they were sent.

        It waits for nobody if it finds room: `messages` of `message_bytes` for each partner.
        Otherwise it waits for its `receive`, and holds up the group's later calls meanwhile.
        """
        tensor = source("tensor", tensor, self.device)
        self._native.pass_messages(self._message("to", to, tensor), None, budget(sms), (tensor,))

    @uncompiled
    def receive(self, out: Tensor, sender: int, *, sms: int | None = None) -> Tensor:
        """Fills `out` with a partner's next message, and returns it.

        A message of another size is dropped, with a `MismatchError`.
        """
        incoming = self._message("sender", sender, target("out", out, self.device))
        self._native.pass_messages(None, incoming, budget(sms), (out,))
        return out

    @uncompiled
    def send_receive(
        self, tensor: Tensor, to: int, out: Tensor, sender: int, *, sms: int | None = None
    ) -> Tensor:
        """Both at once, so that ranks can swap tensors of any size, or pass them round a ring."""
        tensor, out = source("tensor", tensor, self.device), target("out", out, self.device)
        messages = self._message("to", to, tensor), self._message("sender", sender, out)
        self._native.pass_messages(*messages, budget(sms), (tensor, out))
        return out
