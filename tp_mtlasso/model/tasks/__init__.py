"""One class for each task, which says how that task's outputs are compared and distilled.

`base.Task` is the interface, `registry` lists the classes, and `detection` finds a model's task.
"""
