"""Tracing, reading and editing jaxprs, for `fast`, `precise`, `measure` and the audit.

To trace a user's function, start at `wrappers` and `calls`. To read a jaxpr, at `graph` and
`wiring`. To edit one, at `equations`, `inlining` and `ports`. To observe one as it runs, at
`replay` and `tap`.

A *closed* jaxpr carries the values of its constants, and an open one only their variables. JAX
keeps both kinds in the parameters of equations, so most functions here take either, and an edit
returns the kind that it was given.
"""
