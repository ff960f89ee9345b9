"""How much the reader takes from one input, and the errors with which it refuses."""

from spdiag.errors import SpdiagError

MB = 1 << 20

UNPACKED_BYTES = 32 << 30  # of one trace, or of one archive
RATIO = 200  # unpacked to packed size; real traces pack 10 to 40 times ...
RATIO_FREE_BYTES = 64 * MB  # ... and below this size any ratio will do
SPANS = 100_000_000  # in one trace
VALUE_BYTES = 16 * MB  # one event, or one entry of the metadata
REPAIR_BYTES = MB  # the same, if it is not valid JSON
METADATA_BYTES = 64 * MB
METADATA_ENTRIES = 10_000
NESTING = 100
FILES = 20_000  # in a folder or an archive
WORLD_SIZE = 1 << 20


class NotATrace(SpdiagError):
    """A file that holds no recording. Named by the user it is an error; found in a folder it is passed over."""


class Stray(NotATrace):
    """A file that shows no sign of being meant as a trace, such as a log."""


def too_large(where: str, what: str) -> SpdiagError:
    return SpdiagError(f"{where} is past the reader's limit: {what}. If it is a real trace, record fewer steps")


def too_deep(where: str) -> SpdiagError:
    return SpdiagError(f"{where} is past the reader's limit: it nests over {NESTING} levels deep, as no trace does")


def check_unpacked(where: str, unpacked: int, packed: int) -> None:
    if unpacked > UNPACKED_BYTES:
        raise too_large(where, f"it unpacks to over {UNPACKED_BYTES >> 30} GB")
    if unpacked > max(RATIO_FREE_BYTES, RATIO * packed):
        raise SpdiagError(
            f"{where} is past the reader's limit: it unpacks to over {RATIO} times its size. "
            "If you trust it, unpack it yourself"
        )
