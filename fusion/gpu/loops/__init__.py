"""Loops that run inside one launch. The kernels of the body become steps of a team: a thread, a group or the grid.

`forming` cuts ensembles into their elements, before kernels are planned. `teams` says who runs each planned loop,
`layout` where its buffers lie, and `code` writes its kernel out of the `steps`.
"""
