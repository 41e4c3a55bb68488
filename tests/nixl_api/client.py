"""An agent that knows an owner in another process."""

import numpy as np

from rowlane import nixl
from rowlane._system.memory import address

OWNER = """
    from rowlane import nixl
    agent, table = nixl.nixl_agent("owner"), np.zeros(1 << 20, np.uint8)
    registered = agent.register_memory([(table.ctypes.data, table.nbytes, 0, "")], "DRAM")
"""


class Client:
    def __init__(self, owner):
        self.owner, self.agent, self.buffer = (
            owner,
            nixl.nixl_agent("client"),
            np.ones(1 << 20, "u1"),
        )
        self.registered = self.agent.register_memory(
            [(address(self.buffer), 1 << 20, 0, "")], "cpu"
        )
        metadata, self.remote = owner.run(OWNER, "agent.get_agent_metadata(), table.ctypes.data")
        self.agent.add_remote_agent(metadata)

    def handle(self, operation, times=1, **options):
        near = self.agent.prep_xfer_dlist("", self.registered.trim())
        far = self.agent.prep_xfer_dlist("owner", [(self.remote, 1 << 20, 0)], "DRAM")
        zeros = np.zeros(times, np.int64)
        return self.agent.make_prepped_xfer(operation, near, zeros, far, zeros, **options)
