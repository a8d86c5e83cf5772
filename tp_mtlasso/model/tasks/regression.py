"""Regression: quantities, each of which may have its own unit."""

from tp_mtlasso.model.tasks.base import BaseTask


class RegressionTask(BaseTask):
    """A model of quantities, which is judged by the R² of its worst column or group of columns."""

    name = "regression"
    judges_each_column = True
