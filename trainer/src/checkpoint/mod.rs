//! A replica's way into a checkpoint's files, and out of them.

pub mod load;
pub mod save;
pub mod schedule;
