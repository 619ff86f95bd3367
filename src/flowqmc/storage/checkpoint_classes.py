"""The classes that only a checkpoint holds, by their paths within flowqmc.

They are stored field by field under their Python names. No checkpoint has to outlive an upgrade,
so they may change freely. A class that a saved object holds belongs in the schema instead.
"""

CHECKPOINT_CLASSES = (
    "estimation.missed.MissedMass",
    "estimation.run.Extension",
    "estimation.sums.Sums",
    "estimation.sums.Tally",
    "estimation.tasks.Kept",
    "estimation.tasks.Reference",
    "integration.checkpoint.Checkpoint",
    "integration.snapshot.Snapshot",
    "targets.fingerprint.Fingerprint",
    "targets.model.Evaluation",
)
