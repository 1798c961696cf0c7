"""DeepEP's management of NCCL communicators."""


def destroy_all_managed_nccl_comm() -> None:
    """Tokenyard makes none, so there is nothing to destroy."""
