"""The file format, and the journal from which a broken run is replayed."""
