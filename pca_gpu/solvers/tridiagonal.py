"""The flatness of spectrum that the planner assumes."""

USUAL_FLATNESS = 0.2
