"""The tuned constants that decide how many labelled samples are scored, and what is doubted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LabelTuning:
    """The sizes of the labelled sets, and the limits of the checks on their labels."""

    # At most this many of the rows of --data that pruning does not use are scored. That resolves
    # about half a point of accuracy, for two forward passes each.
    max_spare_samples: int = 2000
    # A file that is named for scoring is used whole, unless it is far larger than most test sets.
    max_eval_samples: int = 12_000
    # The samples are held in memory for every model that is scored, and images are large.
    max_bytes: int = 2**30
    # Where pruning would use up the labelled samples, it gives up this share of its own, or the
    # second share if they must also guide a search. Fitting gains little from its last quarter.
    reserved_share: float = 1 / 4
    reserved_share_with_search: float = 2 / 5
    # Pruning gives up no samples beyond this many for the score, and as many for a search.
    enough_samples: int = 500
    # A search scores about eight models, so it gets at most this many samples.
    max_search_samples: int = 1000
    # No interval can be estimated from fewer independent samples than this.
    min_groups: int = 4
    # This many bootstrap resamples fix an interval's ends to a few percent of its width.
    resamples: int = 1000
    # An effect counts as real beyond this many standard errors. It is strict since it stops a run.
    significance: float = 3.0
    # Labels are doubted if another assignment to the classes is right this much more often.
    remapping_gain: float = 0.1
    # Outputs that follow the labels this closely, and yet explain nothing, are on another scale.
    close_correlation: float = 0.5
    # A span that is picked at random has about this F1 score on SQuAD.
    chance_answer_f1: float = 5.0


TUNING = LabelTuning()
