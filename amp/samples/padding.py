"""Holding samples against what the user has said of their padding."""

from __future__ import annotations

import numpy as np

from amp.choices import Padding
from amp.errors import InputError
from amp.graph.roles import Roles, roles_of
from amp.graph.view import View
from amp.model.formats import Array
from amp.samples.samples import Samples
from amp.samples.spool import Values


def cache_length(roles: Roles, feeds: Values) -> int:
    return next((int(feeds[name].shape[axis]) for name, axis in roles.caches.items()), 0)


def contradiction(roles: Roles, feeds: Values, padding: Padding) -> str:
    """How these inputs go against the statement; empty if they keep to it."""
    if padding is Padding.ANY:
        return ""
    for name in roles.padding_masks:
        if padding is Padding.NONE and not np.all(feeds[name] == 1):
            return f"{name!r} is padded"
        if not _is_padded_on_the_right(feeds[name]):
            return f"a row of {name!r} is not ones followed by zeros"
    if padding is Padding.NONE:
        past = cache_length(roles, feeds)
        for name in roles.positions:
            if feeds[name].ndim == 2 and not np.all(feeds[name] == past + np.arange(feeds[name].shape[1])):
                return f"{name!r} does not count on from {past}, the length of the cache"
        if past and roles.tokens and min(np.shape(feeds[roles.tokens])[:2]) > 1:
            return f"{roles.tokens!r} has several tokens on top of a cache, in a batch of more than 1"
    return ""


def check_padding(view: View, samples: Samples, padding: Padding) -> None:
    for index in range(len(samples)) if padding is not Padding.ANY else ():
        if why := contradiction(roles_of(view), samples[index], padding):
            raise InputError(f"{samples.labels[index]} contradicts --padding {padding}: {why}")


def _is_padded_on_the_right(mask: Array) -> bool:
    lengths = np.count_nonzero(mask, axis=1)[:, None]
    return bool(np.all(mask == (np.arange(mask.shape[1]) < np.maximum(lengths, 1))))
