//! The binary as a user runs it, on folders and loopback.

mod bad_input;
mod blame;
mod branching;
mod check;
mod checkpoints;
mod datasets;
mod determinism;
mod drill;
mod evaluation;
mod exporting;
mod fine_tuning;
mod formats;
mod importing;
mod job_files;
mod lab;
mod looking;
mod nodes;
mod recipe;
mod restarts;
mod robots;
mod serving;
mod simulated;
mod socket;
mod speed;
mod stopping;
