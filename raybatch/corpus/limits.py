"""The sizes that bound a reader's time and memory."""

# A longer text makes its row an error row.
TEXT_BYTES = 16 << 20

# A longer line, cell or JSON value stops the reading: the file is not what its name says, or a
# quote was never closed, and the end of the row might be gigabytes away.
RECORD_CHARACTERS = 64 << 20

# How much of a text file is looked at for its header, keys and types.
HEAD_CHARACTERS = 256 << 10
HEAD_LINES = 50  # the header of a CSV file is among these

# A batch ends at whichever comes first.
BATCH_ROWS = 4096
BATCH_BYTES = 16 << 20
