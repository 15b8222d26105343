"""Threads for calls of the user's that may never return."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rlmega.support.plugins import ending_forks


class ThreadPerCall(ThreadPoolExecutor):
    """The executor behind `asyncio.to_thread`. Calls that hang would fill a pool, and keep the process from ending."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # so that a late result is dropped quietly

        def work() -> None:
            try:
                with ending_forks():
                    result = function(*arguments, **keywords)
            except StopIteration:  # which an asyncio future refuses
                future.set_exception(RuntimeError("the call raised StopIteration"))
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        threading.Thread(target=work, daemon=True).start()
        return future
