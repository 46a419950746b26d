"""Run tests with forkserver as the default start method, as it is on Python 3.14."""

import multiprocessing


def use_forkserver():
    import torch.multiprocessing

    multiprocessing.set_start_method("forkserver")
    # Otherwise each worker spends seconds on imports.
    multiprocessing.set_forkserver_preload(["resilient_loader", "pytest"])
    # torch's loader is the ground truth. It goes on forking, because it cannot send the tests' lambdas.
    for name in ("Process", "Queue", "Event"):
        setattr(torch.multiprocessing, name, getattr(multiprocessing.get_context("fork"), name))
