"""The controller's own translation and sync, fed from a state that the cases write."""

import asyncio
import threading
from collections import Counter

from fibmirror.fib.config import Config
from fibmirror.fib.fib import Fib
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Port
from fibmirror.sync import Sync
from harness import kernel, names

NO_OFFLOAD = frozenset({"eth1.666", "eth2.666", "vrf666"})


class Router:
    """One for the whole run, so each case also tests the removal of what the last one left."""

    def __init__(self, device, port_numbers):
        self.device = device
        self.state = KernelState()
        self._ports = {names.index(f"eth{port}"): Port(n) for port, n in port_numbers.items()}
        config = Config(
            max_group_weight=device.max_group_weight,
            checks_reverse_path=device.checks_reverse_path,
            hash_seed=0x5EED,
            no_offload=NO_OFFLOAD,
        )
        self._fib = Fib(self.state, config)
        self.sync = Sync(device)
        self._losses = []
        # A device may have tasks of its own, which must go on while a case waits for packets.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.call(device.connect(self._losses.append))

    def call(self, coroutine):
        result = asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        assert not self._losses, self._losses
        return result

    def close(self):
        self.call(self.device.close())

    def reset(self):
        self.state.become(kernel.baseline())
        self.state.filters.become({})
        self.state.ports.become(self._ports)
        self.mirror()

    def mirror(self):
        self.call(self.sync.apply(self._fib.update()))
        assert not self.sync.overflow, self.sync.overflow

    def counters(self):
        return Counter(self.call(self.device.counters()))

    def differences(self):
        return self.call(self.device.differences(self._fib.entries()))
