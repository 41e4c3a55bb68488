"""What NIXL's module of this name holds."""

from rowlane.nixl import _bindings as nixlBind
from rowlane.nixl._agent import nixl_agent
from rowlane.nixl._constants import DEFAULT_COMM_PORT, nixl_thread_sync_t
from rowlane.nixl._handles import nixl_xfer_handle
from rowlane.nixl._routes import nixl_prepped_dlist_handle
from rowlane.nixl._setup import nixl_agent_config

nixl_backend_handle = int

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]
