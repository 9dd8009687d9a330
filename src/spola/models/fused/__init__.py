"""Puts Spola's CPU kernels in the place of a model's own modules, wherever a trial shows that they compute the same.

Only `forward`s change. Parameters, names and classes stay, and any call that a kernel does not cover goes the old way.
"""
