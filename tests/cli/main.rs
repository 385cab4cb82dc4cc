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
mod formats;
mod importing;
mod job_files;
mod lab;
mod looking;
mod nodes;
mod recipe;
mod restarts;
mod robots;
mod speed;
mod stopping;
