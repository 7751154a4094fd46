"""The algorithms, each written once against a back end. A solver is one file here, and one line in `planner_for`."""
