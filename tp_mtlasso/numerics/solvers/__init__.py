"""The convex problems, their solvers and their certificates."""
