"""Real kills and full disks, in forks of the test process, which has its imports done."""

import multiprocessing
import os
import resource
import signal
import sys
from contextlib import contextmanager

import torch
from safetensors.torch import load_file


def in_a_fork(job):
    """The exit code of a new process that runs `job`."""

    def run():
        torch.set_num_threads(1)  # a fork has none of its parent's threads
        job()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(600)
    process.kill()
    return process.exitcode


def at_each_moment(visit):
    """Call `visit` before each pass through a model, and before each change to a file or folder."""
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: visit() if type(module).__name__.endswith("LMHeadModel") else None
    )

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            visit()

    sys.addaudithook(audit)


def count_moments(job):
    """Run `job` to its end in a new process."""
    count = multiprocessing.Value("i", 0, lock=False)

    def visit():
        count.value += 1

    assert in_a_fork(lambda: (at_each_moment(visit), job())) == 0
    return count.value


def kill_at(moment, job):
    """Run `job` in a new process, and SIGKILL that at this moment. False if it ended before."""
    moments = iter(range(sys.maxsize))

    def visit():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    code = in_a_fork(lambda: (at_each_moment(visit), job()))
    assert code in (0, -signal.SIGKILL)
    return code != 0


@contextmanager
def files_limited_to(size):
    """The system refuses to write past `size` bytes of any file, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def differing_tensors(first, second):
    """Between two saved banks, manifests included."""
    ours, theirs = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    return [key for key in ours | theirs if not torch.equal(ours[key], theirs[key])]
