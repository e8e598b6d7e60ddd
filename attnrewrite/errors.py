"""The errors that attnrewrite raises on purpose."""


class Error(Exception):
    """Base of every error that attnrewrite raises on purpose."""


class PlanError(Error, ValueError):
    """The plan is malformed, or asks for something this model cannot do."""


class UnsupportedModel(Error):
    """The model does something that the rules cannot explain."""


class BackendUnavailable(Error):
    """The backend cannot run here, or cannot run this plan."""


class ContextOverflow(Error):
    """The tokens do not fit in the cache, or pass the length up to which the model is exact."""


class InputError(Error, ValueError):
    """An argument or an input file is not usable."""
