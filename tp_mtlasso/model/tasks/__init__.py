"""One class for each task, which says how that task's outputs are compared and distilled.

`base.BaseTask` is the interface, `registry` lists the classes, and `guessing` finds a model's task.
"""
