"""The maths on tensors: the lasso, selection and least squares. It knows no modules."""
