"""Errors that terminate a command. Each message names the cause and the next step."""


class PodgcError(Exception):
    """The cluster could not be reached or read, or some operations failed."""

    exit_code = 1


class InputError(PodgcError):
    """A flag, an environment variable or an input file is invalid."""

    exit_code = 2
