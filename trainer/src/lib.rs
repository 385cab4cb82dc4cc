//! Config, step loop, optimizer, checkpoints and evaluation.
