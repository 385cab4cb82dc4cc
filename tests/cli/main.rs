//! The binary as a user runs it, on folders and loopback.

mod bad_input;
mod checkpoints;
mod determinism;
mod evaluation;
mod formats;
mod lab;
mod recipe;
mod robots;
mod stopping;
