"""A hyperparameter tuner after Google Vizier (Golovin et al. 2017)."""

from .decorator import TrialsFailed, Tunable, tune
from .parameters import Choice, Discrete, Float, Int
from .playground import play
from .policies.policy import Policy
from .records import State, StudySpec, TrialRecord
from .study import SearchExhausted, Study
from .trial import Infeasible, Trial
from .workers.running import current_trial, report

__all__ = [
    "Choice",
    "Discrete",
    "Float",
    "Infeasible",
    "Int",
    "Policy",
    "SearchExhausted",
    "State",
    "Study",
    "StudySpec",
    "Trial",
    "TrialRecord",
    "TrialsFailed",
    "Tunable",
    "current_trial",
    "play",
    "report",
    "tune",
]
