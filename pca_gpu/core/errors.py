"""What the layers below the estimator raise."""

TOO_LARGE = "The variances are too large for float64. Divide the data by a constant."


class TooFewRowsError(ValueError):
    """The rows so far cannot give the model that was asked for."""


class NotFiniteError(ArithmeticError):
    """Some value was NaN or infinite. Whoever can read the input again says where."""


class NotConvergedError(RuntimeError):
    """The iteration would take more steps or more memory than it may."""
