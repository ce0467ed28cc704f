"""Input for Arrow's parsers that holds no reference to a Python object."""

import pyarrow as pa


def copy_to_arrow(data: bytes) -> pa.BufferReader:
    """Return a reader of a copy of `data` in memory that Arrow owns.

    Arrow's I/O threads can release their input after the call returns. Releasing a Python object
    needs the GIL, and a thread that requests it during interpreter shutdown hangs the process.
    """
    buffer = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(buffer).write(data)
    return pa.BufferReader(buffer)
