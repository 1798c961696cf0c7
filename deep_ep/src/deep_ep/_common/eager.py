"""The compiler sees DeepEP's calls as opaque, and breaks its graph there. So it does with these."""

# Private, but both distributions are released together and pinned to each other.
from tokenyard._calls.pending import uncompiled

__all__ = ["uncompiled"]
