"""Install a plain script's backends and speedups when Bridge builds the model.

The script may change its config until then, so the speedups are checked again at that point.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from core_hooks import upstream
from core_hooks.api.machine import Machine
from core_hooks.api.records import Speedup
from core_hooks.api.types import Chunk, Config, ForwardStep
from core_hooks.config.components import Backends
from core_hooks.config.speedups import recheck_speedups
from core_hooks.training.install import into_model, into_optimizer, into_step
from core_hooks.training.scripted import correct_script_model, follow_setups
from core_hooks.upstream.mends import mend_layer_specs


class DeferredBackends:
    def __init__(
        self,
        config: Config,
        machine: Machine,
        backends: Backends,
        step: ForwardStep,
        print_notices: Callable[[Sequence[str]], None],
    ) -> None:
        self.config = config
        self._machine = machine
        self._inner = step
        self._print_notices = print_notices
        self._set_backends(backends)
        upstream.before_wrapping(config, self._install)
        upstream.keep_adapter_gradients()
        mend_layer_specs()
        follow_setups()

    @property
    def has_speedups(self) -> bool:
        return any(isinstance(each.record, Speedup) for each in self._backends.values())

    def step(self) -> ForwardStep:
        """Return a forward step that uses whichever speedups are still chosen each time it is called."""

        @wraps(self._inner)
        def current(*arguments: Any, **options: Any) -> Any:
            return self._outer(*arguments, **options)

        return current

    def withdraw_speedups(self) -> None:
        self._set_backends(
            {slot: each for slot, each in self._backends.items() if not isinstance(each.record, Speedup)}
        )

    def _set_backends(self, backends: Backends) -> None:
        self._backends = backends
        self._outer = into_step(backends, self._inner)

    def _install(self, chunks: list[Chunk]) -> None:
        backends, notices = recheck_speedups(self._backends, self._machine, self.config)
        if notices:
            self._print_notices(notices)
            self._set_backends(backends)
        correct_script_model(self.config, chunks, self._print_notices)
        into_model(backends, chunks)
        upstream.before_training(partial(into_optimizer, backends))
