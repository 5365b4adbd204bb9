"""What warpfuse raises, besides ValueError and TypeError for a bad argument."""


class Error(Exception):
    """The base of warpfuse's own errors."""


class ModelError(Error):
    """A checkpoint is missing, damaged or unsupported, or it overflows the chosen precision."""


class DeviceError(Error):
    """A device is absent, unusable or out of memory."""
