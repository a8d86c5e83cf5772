"""The report, verdict, warnings and plots that describe what a pruning step did."""
