"""Makes the name "gradweld" known to torch.distributed.

`import torch` runs this through an entry point, so gradweld itself is loaded only for a group.
"""

from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "GRADWELD" not in dist.Backend._plugins:
        dist.Backend.register_backend(
            "gradweld", _create_group, extended_api=True, devices=["cpu", "cuda"]
        )


def _create_group(options: Any, _backend_options: object) -> Any:
    from gradweld.distributed import ProcessGroup

    return ProcessGroup(options)
