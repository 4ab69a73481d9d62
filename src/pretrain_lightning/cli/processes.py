"""Child processes, DDP rendezvous settings, and clean process shutdown."""

import gc
import io
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def exit_on_signal(signal_number: int, _: Any) -> NoReturn:
    """Raise SystemExit, so that locks and temporary files are cleaned up on termination."""
    raise SystemExit(128 + signal_number)


def buffer_standard_output() -> None:
    """Reopen an unbuffered `sys.stdout` (`python -u`) with line buffering.

    A raw stream reports a partial write only in its return value, which CSV writers ignore.
    """
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        sys.stdout = open(  # noqa: SIM115 - stays open until the process exits
            sys.stdout.fileno(), "w", buffering=1, encoding=sys.stdout.encoding, closefd=False
        )


def flush_standard_output() -> None:
    """Flush `sys.stdout`. If that raises, discard its buffer, so that the error occurs once."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def skip_final_collection() -> None:
    """Exempt all objects from the garbage collection at exit, unless one of them depends on it.

    Only the collector flushes an open file in a reference cycle. An extension built with nanobind,
    such as triton, prints a leak report if its objects are not collected.
    """
    objects = gc.get_objects()
    files = (item for item in objects if type(item) is io.FileIO and not item.closed)
    has_output_file = any(file.writable() and file.fileno() > 2 for file in files)
    classes = {id(type(item)): type(item) for item in objects}.values()  # Some are unhashable.
    has_nanobind = any(getattr(cls, "__module__", None) == "nanobind" for cls in classes)
    if not (has_output_file or has_nanobind):
        gc.freeze()


def get_node_rank() -> int:
    return int(os.environ.get("NODE_RANK", "0"))


def make_rendezvous_environment(world_size: int, local_world_size: int) -> dict[str, str]:
    """Return the environment variables of a DDP rank.

    A single node uses a free loopback port. For several nodes, the user sets the address.
    """
    environment = {"WORLD_SIZE": str(world_size)}
    if world_size > local_world_size:
        return environment
    with socket.socket() as temporary_socket:
        temporary_socket.bind(("127.0.0.1", 0))
        port = temporary_socket.getsockname()[1]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    return environment


def run_in_processes(
    run_worker: Callable[[int], None],
    process_count: int,
    start_method: str,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Call `run_worker` in child processes, which terminate with this process.

    Args:
        run_worker: Function that receives the index of its process.
        process_count: Number of child processes.
        start_method: "spawn" divides this process's threads among the children. "fork" gives
            each child one thread, since OpenMP deadlocks on the parent's threads after a fork.
        on_poll: Function that is called about once per second while the children run.
    """
    import torch

    thread_count = 1 if start_method == "fork" else max(1, torch.get_num_threads() // process_count)
    context = torch.multiprocessing.start_processes(
        _run_child, (run_worker, thread_count), process_count, join=False, start_method=start_method
    )
    try:
        while not context.join(timeout=1):
            on_poll()
    finally:
        for process in context.processes:
            process.kill()
            process.join()


def _run_child(process_index: int, run_worker: Callable[[int], None], thread_count: int) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    # Torch sends SIGINT when the parent exits. Its locks are then released, so writing must stop.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, exit_on_signal)
    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)
    run_worker(process_index)
