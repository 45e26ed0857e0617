"""The thread pool, as generated code.

A caller runs its job in a *team*, which has a *place* for each thread (`tasks.py`). Workers hold
those places (`threads.py`), and are shared out among the callers (`sharing.py`). A caller can
always finish its job alone, so the sharing decides only how fast that goes.

An export to C compiles this code. The runtime links it ready-made, so after a change run
`python -m scripts.pool_objects`.
"""
