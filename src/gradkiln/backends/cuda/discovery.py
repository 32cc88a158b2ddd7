from gradkiln._errors import DeviceError
from gradkiln.backends.gpu.found import Found


def find() -> list[Found]:
    raise DeviceError("no CUDA device was found.")
