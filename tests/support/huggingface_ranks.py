"""Runs a test on ranks that look launched, and imports Accelerate only there."""

import functools
import inspect

from support.ranks import on_ranks


def hosted(body):
    """The test's first arguments are its Rank and the module support.huggingface."""

    @functools.wraps(body)
    def test(rank, **arguments):
        from support import huggingface

        with huggingface.launched(rank):
            body(rank, huggingface, **arguments)

    first, _, *others = inspect.signature(body).parameters.values()
    test.__signature__ = inspect.Signature([first, *others])
    return on_ranks(2)(test)
