"""Everything that needs asyncssh. It is imported when the first SSH node is used."""

import ctypes.util
import importlib
import warnings

# asyncssh names ciphers that cryptography has deprecated, which is nothing that a user can mend.
warnings.filterwarnings("ignore", module=r"asyncssh(\.|$)")


def _import_without_liboqs() -> None:
    """Not finding that rare library takes two runs each of ldconfig, gcc and ld: 0.1 s."""
    find = ctypes.util.find_library
    ctypes.util.find_library = lambda name: None if "oqs" in name else find(name)
    try:
        importlib.import_module("asyncssh")
    finally:
        ctypes.util.find_library = find


_import_without_liboqs()
